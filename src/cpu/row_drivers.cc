// gate_gelu_quant and glu_quant, whose rows are independent.
#include "cpu/drivers.h"
#include "cpu/operands.h"
#include "cpu/tiles.h"

namespace gatequant::cpu {
namespace {

constexpr int64_t kTileValues = 16 * int64_t{1024};

// Tiles of whole rows where `splittable` is false, or there are rows enough.
class RowTiles {
 public:
  RowTiles(const Source& source, const Workers& workers, bool splittable)
      : source_(source),
        height_(std::max<int64_t>(kTileValues / std::max<int64_t>(source.cols, 1), 1)),
        stacks_(ceil_div(source.rows, height_)),
        split_(source.cols, std::max<int64_t>(source.cols, 1), splittable ? stacks_ : 0, workers) {}

  int64_t count() const { return stacks_ * split_.count(); }
  Tile tile(int64_t index) const {
    const int64_t row = index / split_.count() * height_;
    return split_.piece(index % split_.count(), row, std::min(height_, source_.rows - row));
  }

 private:
  const Source& source_;
  int64_t height_;
  int64_t stacks_;
  ColumnSplit split_;
};

// Calls body(col, count) for runs that cover [begin, end).
template <class Body>
void for_each_run(int64_t begin, int64_t end, Body body) {
  for (int64_t col = begin; col < end; col += kMaxRun) body(col, std::min(kMaxRun, end - col));
}

// A row or more further down, unless that is too far ahead to stay in L2.
Position later_than(const Source& source, int64_t row, int64_t col) {
  if (source.cols > 16 * kLookahead) return {row, std::min(col + kLookahead, source.cols)};
  return {row + ceil_div(kLookahead, source.cols), col};
}

bool should_stream(const Source& source) {
  return exceeds_cache(source.rows * source.cols * (2 * byte_size(source.dtype) + 1));
}

struct GateGeluScratch {
  OperandReader reader;
  alignas(kCacheLine) uint8_t short_run[kMinRun];
};

// A longer row is activated twice, once to find its scale, so that scratch memory stays fixed.
constexpr int64_t kMaxKeptValues = 32 * int64_t{1024};

struct GluQuantScratch {
  OperandReader reader;
  alignas(kCacheLine) float values[kMaxKeptValues];
  uint32_t amax[kMaxRun / kWideBlock];
  float scales[kMaxRun / kWideBlock];
};

class RowQuantizer {
 public:
  RowQuantizer(const Kernels& kernels, const GluQuantPlan& plan)
      : kernels_(kernels),
        plan_(plan),
        loop_(kernels.values_loop(plan.source)),
        stream_(should_stream(plan.source)) {}

  void quantize_blocks(GluQuantScratch& scratch, int64_t row, int64_t begin, int64_t end) const {
    for_each_run(begin, end, [&](int64_t col, int64_t count) {
      const int64_t blocks = activate(scratch, row, col, count, scratch.values);
      float* scales = plan_.scales + row * plan_.scales_per_row() + col / kWideBlock;
      for (int64_t i = 0; i < blocks; ++i) scales[i] = float_scale(plan_.format, scratch.amax[i]);
      encode(row, col, count, scratch.values, scales);
    });
  }

  void quantize_row(GluQuantScratch& scratch, int64_t row) const {
    const int64_t cols = plan_.source.cols;
    const bool kept = cols <= kMaxKeptValues;
    uint32_t amax = 0;
    for_each_run(0, cols, [&](int64_t col, int64_t count) {
      const int64_t blocks = activate(scratch, row, col, count, scratch.values + (kept ? col : 0));
      amax = std::max(amax, *std::max_element(scratch.amax, scratch.amax + blocks));
    });
    plan_.scales[row] = float_scale(plan_.format, amax);
    std::ranges::fill(scratch.scales, plan_.scales[row]);
    for_each_run(0, cols, [&](int64_t col, int64_t count) {
      float* values = scratch.values + (kept ? col : 0);
      if (!kept) activate(scratch, row, col, count, values);
      encode(row, col, count, values, scratch.scales);
    });
  }

 private:
  void encode(int64_t row, int64_t col, int64_t count, const float* values, const float* scales) const {
    const Prefetch prefetch = deferred_input(plan_.source, later_than(plan_.source, row, col), count);
    kernels_.encode_scaled(plan_.format,
                           {values, count, scales, prefetch, plan_.data.line(row) + col, stream_});
  }

  // Leaves each block's amax in the scratch, and returns how many there are.
  int64_t activate(GluQuantScratch& scratch, int64_t row, int64_t col, int64_t count, float* values) const {
    loop_(plan_.source.glu,
          scratch.reader.read(kernels_, plan_.source, {row, col}, count, later_than(plan_.source, row, col)),
          std::max(count, kMinRun), scratch.reader.read_factors(plan_.smooth, col, count), values);
    const int64_t blocks = ceil_div(count, kWideBlock);
    std::fill(values + count, values + blocks * kWideBlock, 0.0F);
    kernels_.measure_wide_blocks(values, blocks, scratch.amax);
    return blocks;
  }

  const Kernels& kernels_;
  const GluQuantPlan& plan_;
  ValuesLoop loop_;
  bool stream_;
};

}  // namespace

void drive(const Kernels& kernels, const GateGeluPlan& plan, const gq_context& context) {
  const Source& source = plan.source;
  const GateGeluLoop loop = kernels.gate_gelu_loop(plan);
  // A last batch that overlaps the one before would not be aligned.
  const bool stream = should_stream(source) && is_line_aligned(plan.out) && source.cols % kCacheLine == 0;
  Workers workers(context, source.rows * source.cols);
  const RowTiles tiles(source, workers, true);
  workers.for_each<GateGeluScratch>(tiles.count(), [&](GateGeluScratch& scratch, int64_t unit) {
    const Tile tile = tiles.tile(unit);
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      for_each_run(tile.col, tile.col + tile.cols, [&](int64_t col, int64_t count) {
        uint8_t* out = plan.out.line(row) + col;
        const bool is_short = count < kMinRun;
        const Int8Row to{scratch.reader.read_factors(plan.scale, col, count), plan.clamp,
                         is_short ? scratch.short_run : out, stream && !is_short};
        loop(source.glu,
             scratch.reader.read(kernels, source, {row, col}, count, later_than(source, row, col)),
             std::max(count, kMinRun), to);
        if (is_short) std::copy_n(scratch.short_run, count, out);
      });
    }
  });
}

void drive(const Kernels& kernels, const GluQuantPlan& plan, const gq_context& context) {
  const Source& source = plan.source;
  if (source.cols == 0) {
    std::fill_n(plan.scales, source.rows * plan.scales_per_row(), 0.0F);
    return;
  }
  const RowQuantizer quantizer(kernels, plan);
  Workers workers(context, source.rows * source.cols);
  const RowTiles tiles(source, workers, plan.blocked);
  workers.for_each<GluQuantScratch>(tiles.count(), [&](GluQuantScratch& scratch, int64_t unit) {
    const Tile tile = tiles.tile(unit);
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      if (plan.blocked) {
        quantizer.quantize_blocks(scratch, row, tile.col, tile.col + tile.cols);
      } else {
        quantizer.quantize_row(scratch, row);
      }
    }
  });
}

}  // namespace gatequant::cpu
