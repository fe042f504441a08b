// A tile is a piece of a slab. Its bands go through the row side a strip of rows at a time, while the
// strip is in L1, and then through the column side from L2.
#include <bit>

#include "cpu/drivers.h"
#include "cpu/key_maker.h"
#include "cpu/tile_scales.h"
#include "numerics/row_sum.h"

namespace gatequant::cpu {
namespace {

constexpr int64_t kMaxWidth = kMaxRun;
constexpr int64_t kStripValues = 2048;
constexpr int64_t kStripCapacity = std::max(kStripValues, kMaxWidth) + kStripMultiple;
// An odd number of cache lines, so that a column of the tile does not crowd into a few cache sets.
constexpr int64_t kCodePitch = kMaxWidth + kCacheLine;

// A call touches only what it needs of this.
struct Scratch {
  KeyScratch source;
  alignas(kCacheLine) uint16_t keys[kStripCapacity];
  alignas(kCacheLine) uint16_t row_amax[kStripCapacity / kBlock + kVectorBytes];
  alignas(kCacheLine) uint8_t row_floors[kStripCapacity / kBlock + kVectorBytes];
  alignas(kCacheLine) uint16_t col_amax[kMaxWidth];
  alignas(kCacheLine) uint8_t col_floors[kMaxWidth];
  alignas(kCacheLine) uint8_t col_scales[kSlabBlocks * kMaxWidth];
  alignas(kCacheLine) uint8_t row_scales[kSlab * kMaxWidth / kBlock + kVectorBytes];
  alignas(kCacheLine) uint8_t parts[kBlock * kMaxWidth * kMaxPartBytes];
  alignas(kCacheLine) uint16_t lifted[kBlock * kMaxWidth + kMinRun];
  alignas(kCacheLine) uint8_t col_codes[kSlab * kCodePitch];
  alignas(kCacheLine) float weight_sums[kSlab][kSumLanes];
};

// What all of a call's tiles share.
struct Pipeline {
  const Kernels& kernels;
  const MxPlan& plan;
  KeyMaker key_maker;
  Encoders encoders;
  bool stream;
};

class TileQuantizer {
 public:
  TileQuantizer(const Pipeline& pipeline, Scratch& scratch, const GroupSpan& span, const Tile& tile,
                const Tile& next)
      : pipeline_(pipeline),
        kernels_(pipeline.kernels),
        plan_(pipeline.plan),
        scratch_(scratch),
        span_(span),
        tile_(tile),
        next_(next),
        width_(round_up(tile.cols, is_gemm() ? kSlab : kVectorBytes)),
        strip_rows_(std::clamp<int64_t>(std::bit_floor<uint64_t>(kStripValues / width_), 1, kMaxStripRows)) {}

  void run() {
    for (int64_t band = 0; band < tile_.rows; band += kBlock) {
      const int64_t end = std::min(band + kBlock, tile_.rows);
      if (plan_.col.wanted) std::fill_n(scratch_.col_amax, width_, 0);
      for (int64_t row = band; row < end; row += strip_rows_)
        quantize_strip(row, std::min(strip_rows_, end - row));
      if (plan_.col.wanted) quantize_columns(band, end - band);
    }
    if (plan_.row.wanted) finish_rows();
    if (plan_.col.wanted) finish_columns();
  }

 private:
  bool is_gemm() const { return plan_.geometry.layout == Layout::kGemm; }
  int64_t packed() const { return values_per_byte(plan_.geometry.format); }
  int64_t row_blocks() const { return width_ / kBlock; }

  // Rows count from the top of the tile from here on.
  EncodeJob job_for(int64_t row, int64_t rows, BlockScales scales, OutLines data) const {
    const int64_t in_band = row % kBlock * width_;
    const OutLines out{data.data != nullptr ? data.line(tile_.row + row) + tile_.col / packed() : nullptr,
                       data.pitch};
    return {.rows = rows,
            .cols = tile_.cols,
            .width = width_,
            .keys = scratch_.keys,
            .lifted = plan_.source.dtype == Dtype::kFloat32 ? scratch_.lifted + in_band : nullptr,
            .parts = plan_.col.wanted ? scratch_.parts + in_band * pipeline_.encoders.part_bytes : nullptr,
            .scales = scales,
            .out = out,
            .pack = true,
            .stream = pipeline_.stream && is_line_aligned(out)};
  }

  void look_past(int64_t row) {
    Tile ahead = row < tile_.rows ? Tile{tile_.row + row, tile_.rows - row, tile_.col, tile_.cols} : next_;
    ahead.rows = std::min(ahead.rows, strip_rows_);
    prefetcher_ = scratch_.source.reader.prefetcher(plan_.source, ahead);
  }

  void make_keys(int64_t first, int64_t rows) {
    for (int64_t row = first; row < first + rows; ++row) {
      uint16_t* keys = scratch_.keys + (row - first) * width_;
      pipeline_.key_maker.make(scratch_.source, tile_.row + row, tile_.col, tile_.cols,
                               {keys, scratch_.lifted + row % kBlock * width_, nullptr},
                               plan_.row_weight_grad != nullptr ? scratch_.weight_sums[row] : nullptr,
                               prefetcher_);
      std::fill(keys + tile_.cols, keys + width_, 0);
    }
    std::fill(scratch_.keys + rows * width_, scratch_.keys + round_up(rows * width_, kStripMultiple), 0);
  }

  void quantize_strip(int64_t row, int64_t rows) {
    look_past(row + rows);
    make_keys(row, rows);
    kernels_.measure(scratch_.keys, rows * width_, width_, plan_.row.wanted ? scratch_.row_amax : nullptr,
                     plan_.col.wanted ? scratch_.col_amax : nullptr);
    const BlockScales scales{scratch_.row_scales + row * row_blocks(), scratch_.row_floors};
    const EncodeLoop loop =
        plan_.row.wanted ? pipeline_.encoders.rows[scale(scratch_.row_amax, rows * row_blocks(), scales)]
                         : pipeline_.encoders.parts_only;
    loop(job_for(row, rows, scales, plan_.row.data), prefetcher_);
  }

  void quantize_columns(int64_t row, int64_t rows) {
    const BlockScales scales{scratch_.col_scales + row / kBlock * width_, scratch_.col_floors};
    EncodeJob job = job_for(row, rows, scales, is_gemm() ? OutLines{} : plan_.col.data);
    if (is_gemm()) {
      job.out = {scratch_.col_codes + row * kCodePitch, kCodePitch};
      job.pack = job.stream = false;
    }
    pipeline_.encoders.columns[scale(scratch_.col_amax, width_, scales)](job, prefetcher_);
  }

  // Returns the index of the encoder that these blocks need.
  size_t scale(const uint16_t* amax, int64_t count, const BlockScales& scales) const {
    return static_cast<size_t>(kernels_.scale_blocks(plan_.geometry.format, plan_.rule, amax, count, scales));
  }

  void finish_rows() {
    uint8_t* dense = scratch_.row_scales;
    if (is_gemm()) std::fill(dense + tile_.rows * row_blocks(), dense + kSlab * row_blocks(), 0);
    write_row_scales(plan_.geometry, span_, tile_, {dense, row_blocks()}, plan_.row.scales);
  }

  void finish_columns() {
    const int64_t bands = ceil_div(tile_.rows, kBlock);
    std::fill(scratch_.col_scales + bands * width_, scratch_.col_scales + kSlabBlocks * width_, 0);
    write_col_scales(plan_.geometry, span_, tile_, {scratch_.col_scales, width_}, plan_.col.scales);
    if (!is_gemm()) return;

    const OutLines codes{scratch_.col_codes, kCodePitch};
    for (int64_t row = tile_.rows; row < bands * kBlock; ++row) std::fill_n(codes.line(row), width_, 0);
    const int64_t lines = bands * kBlock / packed();
    if (packed() == 2) kernels_.pack_lines(codes, lines, tile_.cols);
    const CodePlace place = code_place(plan_.geometry, Axes::kCol, span_, tile_.row, tile_.col);
    const OutLines out{plan_.col.data.line(place.line) + place.index / packed(), plan_.col.data.pitch};
    kernels_.transpose({codes.data, codes.pitch}, lines, tile_.cols, out,
                       pipeline_.stream && is_line_aligned(out) && lines % kCacheLine == 0);
  }

  const Pipeline& pipeline_;
  const Kernels& kernels_;
  const MxPlan& plan_;
  Scratch& scratch_;
  const GroupSpan& span_;
  Tile tile_;
  Tile next_;  // the tile that this thread will most likely do after this one
  int64_t width_;
  int64_t strip_rows_;
  Prefetcher prefetcher_;
};

GapFiller gaps_of(const MxPlan& plan, const Slabs& slabs) {
  GapFiller gaps;
  for (const GroupSpan& span : slabs.groups()) gaps.add(gap_after_group(plan, span));
  for_each_final_gap(plan, slabs.groups().back(), [&](const Gap& gap) { gaps.add(gap); });
  return gaps;
}

}  // namespace

void drive(const Kernels& kernels, const MxPlan& plan, const gq_context& context) {
  const MxGeometry& g = plan.geometry;
  const Slabs slabs(g.groups);
  const GapFiller gaps = gaps_of(plan, slabs);
  const int64_t values = slabs.groups().back().end * g.cols;
  const int64_t bytes_per_value =
      byte_size(plan.source.dtype) * (plan.source.stage == Stage::kIdentity ? 1 : 2) + 2;
  const Pipeline pipeline{kernels, plan, KeyMaker(kernels, plan.source),
                          kernels.encoders(g.format, plan.rounding), exceeds_cache(values * bytes_per_value)};
  Workers workers(context, values + gaps.bytes() / 8);
  const ColumnSplit split(g.cols, kMaxWidth, slabs.count(), workers);

  const auto tile_at = [&](int64_t index) {
    return index < slabs.count() * split.count()
               ? slabs.tile(index / split.count(), split, index % split.count())
               : Tile{};
  };
  const auto quantize_tile = [&](Scratch& scratch, int64_t index) {
    TileQuantizer(pipeline, scratch, slabs.group_of(index / split.count()), tile_at(index),
                  tile_at(index + 1))
        .run();
  };
  // A row weight's gradient is summed in a fixed order, so one worker takes all of a slab's tiles.
  const auto quantize_slab = [&](Scratch& scratch, int64_t slab) {
    const Tile rows = slabs.tile(slab, split, 0);
    for (int64_t row = 0; row < rows.rows; ++row) std::ranges::fill(scratch.weight_sums[row], 0.0F);
    for (int64_t piece = 0; piece < split.count(); ++piece)
      quantize_tile(scratch, slab * split.count() + piece);
    for (int64_t row = 0; row < rows.rows; ++row) {
      plan.row_weight_grad[rows.row + row] = fold_partial_sums(scratch.weight_sums[row]);
    }
  };

  const bool by_slab = plan.row_weight_grad != nullptr;
  const int64_t units = slabs.count() * (by_slab ? 1 : split.count());
  workers.run<Scratch>(kernels, units + gaps.units(), [&](Scratch& scratch, int64_t unit) {
    if (unit >= units) return gaps.fill(unit - units);
    return by_slab ? quantize_slab(scratch, unit) : quantize_tile(scratch, unit);
  });
  if (plan.padded_ends == nullptr) return;
  for (const GroupSpan& span : slabs.groups())
    plan.padded_ends[span.index] = static_cast<int32_t>(span.padded_end());
}

}  // namespace gatequant::cpu
