#include "cpu/row_workers.h"

namespace gatequant::cpu {
namespace {

// Whole rows, unless they are few and `may_cut`.
Tiling row_tiling(const Plan& plan, bool may_cut) {
  constexpr int64_t kTileValues = 16 * int64_t{1024};
  const int64_t cols = std::max<int64_t>(plan.cols, 1);
  return {std::max<int64_t>(kTileValues / cols, 1), plan.cols, may_cut ? cols : Tiling::kUncut,
          Walk::kAcross};
}

// Calls body(col, count) for runs that cover [begin, end).
template <class Body>
void for_each_run(int64_t begin, int64_t end, Body body) {
  for (int64_t col = begin; col < end; col += kMaxRun) body(col, std::min(kMaxRun, end - col));
}

// A row or more further down, unless that is too far ahead to stay in L2.
Position later_than(const Plan& plan, Position now) {
  if (plan.cols > 16 * kLookahead) return {now.row, std::min(now.col + kLookahead, plan.cols)};
  return {std::min(now.row + ceil_div(kLookahead, plan.cols), plan.rows - 1), now.col};
}

}  // namespace

Tiling GivenScaleWorker::tiling(const Plan& plan, const Workers& /*workers*/) {
  return row_tiling(plan, true);
}

GivenScaleWorker::GivenScaleWorker(const Kernels& kernels, const Plan& plan, bool stream, Scratch& scratch)
    : kernels_(kernels),
      plan_(plan),
      scratch_(scratch),
      loop_(kernels.given_scale_loop(plan.source)),
      // A last batch that overlaps the one before would not be aligned.
      stream_(stream && is_line_aligned(plan.row.data) && plan.cols % kCacheLine == 0) {}

void GivenScaleWorker::run(const Tiles& tiles, int64_t index) {
  const Tile tile = tiles[index];
  const Source& source = plan_.source;
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    for_each_run(tile.col, tile.col + tile.cols, [&](int64_t col, int64_t count) {
      uint8_t* out = plan_.row.data.line(row) + col;
      const bool is_short = count < kMinRun;
      const Int8Row to{scratch_.reader.read_factors(source.col_factors, col, count), source.clamp,
                       is_short ? scratch_.short_run : out, stream_ && !is_short};
      loop_(source.glu,
            scratch_.reader.read(kernels_, source, {row, col}, count, later_than(plan_, {row, col})),
            std::max(count, kMinRun), to);
      if (is_short) std::copy_n(scratch_.short_run, count, out);
    });
  }
}

Tiling RowWorker::tiling(const Plan& plan, const Workers& /*workers*/) {
  return row_tiling(plan, plan.scheme.block != kWholeRow);
}

RowWorker::RowWorker(const Kernels& kernels, const Plan& plan, bool stream, Scratch& scratch)
    : kernels_(kernels),
      plan_(plan),
      scratch_(scratch),
      source_(kernels, plan, false, scratch.source),
      dtype_(plan.source.col_factors != nullptr ? Dtype::kFloat32 : plan.source.dtype),
      loop_(kernels.scaled_loop(dtype_, plan.scheme.element)),
      stream_(stream) {}

void RowWorker::run(const Tiles& tiles, int64_t index) {
  const Tile tile = tiles[index];
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    plan_.scheme.block == kWholeRow ? quantize_row(row)
                                    : quantize_blocks(row, tile.col, tile.col + tile.cols);
  }
}

void RowWorker::quantize_blocks(int64_t row, int64_t begin, int64_t end) {
  for_each_run(begin, end, [&](int64_t col, int64_t count) {
    const uint8_t* run = values({row, col}, count, 0, false);
    uint32_t amax[kMaxRun / kFloatBlock];
    kernels_.measure_blocks(dtype_, run, count, kFloatBlock, amax);
    float* scales =
        reinterpret_cast<float*>(plan_.row.scales) + row * plan_.row.scales_per_row + col / kFloatBlock;
    for (int64_t i = 0; i * kFloatBlock < count; ++i) scales[i] = float_scale(plan_.scheme.element, amax[i]);
    encode({row, col}, count, run, scales);
  });
}

void RowWorker::quantize_row(int64_t row) {
  const bool kept = plan_.cols <= kMaxKeptValues;
  uint32_t amax = 0;
  for_each_run(0, plan_.cols, [&](int64_t col, int64_t count) {
    uint32_t run_amax = 0;
    kernels_.measure_blocks(dtype_, values({row, col}, count, kept ? col : 0, false), count, kMaxRun,
                            &run_amax);
    amax = std::max(amax, run_amax);
  });
  float scales[kMaxRun / kFloatBlock];
  std::ranges::fill(
      scales, reinterpret_cast<float*>(plan_.row.scales)[row] = float_scale(plan_.scheme.element, amax));
  for_each_run(0, plan_.cols, [&](int64_t col, int64_t count) {
    encode({row, col}, count, values({row, col}, count, kept ? col : 0, kept), scales);
  });
}

// A run's values, then zeros to a whole step. A plain matrix is read where it lies.
const uint8_t* RowWorker::values(Position first, int64_t count, int64_t kept_at, bool already_made) {
  const Source& source = plan_.source;
  const int64_t size = byte_size(dtype_);
  const bool in_place = source.kind == SourceKind::kMatrix && count % kStepValues == 0;
  const uint8_t* input =
      in_place ? source.gate.line(first.row) + first.col * byte_size(source.dtype) : nullptr;
  if (in_place && source.col_factors == nullptr) return input;
  uint8_t* kept = scratch_.kept + kept_at * size;
  if (already_made) return kept;
  uint8_t* made = source.col_factors != nullptr ? scratch_.before_factors : kept;
  if (!in_place) source_.make({first, count, {made, nullptr}, later_than(plan_, first)});
  if (source.col_factors != nullptr) {
    kernels_.multiply(source.dtype, in_place ? input : made,
                      scratch_.source.reader.read_factors(source.col_factors, first.col, count),
                      std::max(count, kMinRun), reinterpret_cast<float*>(kept));
  }
  std::fill(kept + count * size, kept + pad_to(count, kStepValues) * size, 0);
  return kept;
}

void RowWorker::encode(Position first, int64_t count, const uint8_t* values, const float* scales) const {
  loop_({values, count, scales, source_.deferred(later_than(plan_, first), count),
         plan_.row.data.line(first.row) + first.col, stream_});
}

}  // namespace gatequant::cpu
