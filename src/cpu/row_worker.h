// For schemes with a scale for each row, or given ones: each row goes from the input to its codes by itself,
// run by run.
#pragma once

#include "cpu/source_rows.h"
#include "cpu/tiles.h"
#include "numerics/scalar.h"

namespace gatequant::cpu {

class RowWorker {
 public:
  // A longer row is made twice, once to find its scale, so that scratch memory stays fixed.
  static constexpr int64_t kMaxKeptValues = 32 * int64_t{1024};

  struct Scratch {
    SourceRows::Scratch source;
    alignas(kCacheLine) uint8_t run[kMaxRun * sizeof(float)];
    alignas(kCacheLine) uint8_t kept[kMaxKeptValues * sizeof(float)];
  };

  static Tiling tiling(const Plan& plan, const Workers& /*workers*/) {
    constexpr int64_t kTileValues = 16 * int64_t{1024};
    const int64_t cols = std::max<int64_t>(plan.cols, 1);
    return {std::max<int64_t>(kTileValues / cols, 1), plan.cols, measures_rows(plan) ? Tiling::kUncut : cols,
            Walk::kAcross};
  }

  RowWorker(const Kernels& kernels, const Plan& plan, bool stream, Scratch& scratch)
      : kernels_(kernels),
        plan_(plan),
        scratch_(scratch),
        source_(kernels, plan, false, scratch.source),
        dtype_(plan.source.col_factors != nullptr ? Dtype::kFloat32 : plan.source.dtype),
        encode_(kernels.float_loop(dtype_, false)),
        under_given_scales_(kernels.given_scale_loop(plan.source)),
        stream_(stream) {
    job_.scales = {&scale_, &factor_};
    job_.block_shift = plan.row.block_shift;
    job_.stream = stream;
  }

  void run(const Tiles& tiles, int64_t index) {
    const Tile tile = tiles[index];
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      if (measures_rows(plan_)) measure_row(row);
      for (int64_t col = tile.col; col < tile.col + tile.cols; col += kMaxRun) {
        const int64_t count = std::min(kMaxRun, tile.col + tile.cols - col);
        measures_rows(plan_) ? quantize_run({row, col}, count)
                             : quantize_under_given_scales({row, col}, count);
      }
    }
  }

  void finish() {}

 private:
  static bool measures_rows(const Plan& plan) { return plan.scheme.scale != ScaleKind::kGiven; }

  // A row or more further down, unless that is too far ahead to stay in L2.
  Position later_than(Position now) const {
    if (plan_.cols > 16 * kLookahead) return {now.row, std::min(now.col + kLookahead, plan_.cols)};
    return {std::min(now.row + rows_ahead_, plan_.rows - 1), now.col};
  }

  void quantize_under_given_scales(Position first, int64_t count) const {
    const Source& source = plan_.source;
    OperandReader& reader = scratch_.source.reader;
    uint8_t* out = plan_.row.data.line(first.row) + first.col;
    const bool is_short = count < kMinRun;
    // A last batch that overlaps the one before would not be aligned.
    const bool stream = stream_ && is_line_aligned(plan_.row.data) && plan_.cols % kCacheLine == 0;
    under_given_scales_(source.glu, reader.read(kernels_, source, first, count, later_than(first)),
                        std::max(count, kMinRun),
                        {reader.read_factors(source.col_factors, first.col, count), source.clamp,
                         is_short ? scratch_.run : out, stream});
    if (is_short) std::copy_n(scratch_.run, count, out);
  }

  void measure_row(int64_t row) {
    uint32_t amax = 0;
    for (int64_t col = 0; col < plan_.cols; col += kMaxRun) {
      const int64_t count = std::min(kMaxRun, plan_.cols - col);
      amax = std::max(amax, kernels_.measure_all(values({row, col}, count, false), false, {}));
    }
    scale_ = reinterpret_cast<float*>(plan_.row.scales)[row] =
        scalar::float_scale(grid_, false, bit_cast<float>(amax));
    factor_ = 1 / divisor(scale_);
    job_.careful = !has_safe_reciprocal(divisor(scale_));
  }

  void quantize_run(Position first, int64_t count) {
    job_.values = values(first, count, keeps_rows_);
    job_.out.data = plan_.row.data.line(first.row) + first.col;
    job_.prefetch = source_.deferred(later_than(first), count);
    encode_(plan_.scheme, job_);
  }

  // A run's values, then zeros to a whole step. A plain matrix is read where it lies.
  Values values(Position first, int64_t count, bool already_kept) const {
    const Source& source = plan_.source;
    const int64_t size = byte_size(dtype_);
    const bool in_place = source.kind == SourceKind::kMatrix && count % kStepValues == 0;
    const uint8_t* input =
        in_place ? source.gate.line(first.row) + first.col * byte_size(source.dtype) : scratch_.run;
    if (in_place && source.col_factors == nullptr) return {dtype_, {input, 0}, 1, count};
    uint8_t* kept = scratch_.kept + (keeps_rows_ ? first.col * size : 0);
    if (already_kept) return {dtype_, {kept, 0}, 1, count};
    if (!in_place)
      source_.make(
          {first, count, {source.col_factors != nullptr ? scratch_.run : kept, nullptr}, later_than(first)});
    if (source.col_factors != nullptr) {
      kernels_.multiply(source.dtype, input,
                        scratch_.source.reader.read_factors(source.col_factors, first.col, count),
                        std::max(count, kMinRun), reinterpret_cast<float*>(kept));
    }
    std::fill(kept + count * size, kept + pad_to(count, kStepValues) * size, 0);
    return {dtype_, {kept, 0}, 1, count};
  }

  const Kernels& kernels_;
  const Plan& plan_;
  Scratch& scratch_;
  SourceRows source_;
  Dtype dtype_;  // of the values, after the column factors
  FloatLoop encode_;
  GivenScaleLoop under_given_scales_;
  bool stream_;
  bool keeps_rows_ = measures_rows(plan_) && plan_.cols <= kMaxKeptValues;
  int64_t rows_ahead_ = ceil_div(kLookahead, std::max<int64_t>(plan_.cols, 1));
  Grid grid_ = grid_for(plan_.scheme.element);
  float scale_ = 0;  // of the row
  float factor_ = 0;
  FloatJob job_{};
};

}  // namespace gatequant::cpu
