// Holds a tile's values in their own dtype: a strip at a time, or a whole band where blocks span rows.
#pragma once

#include <bit>

#include "cpu/column_writer.h"
#include "cpu/source_rows.h"

namespace gatequant::cpu {

// What FloatQuantizer and AmaxMeter share. They are StripWorker's quantizers.
class BandBuffer {
 public:
  static constexpr bool kTakesKeys = false;
  static constexpr int64_t kStripValues = 2 * kMaxRun;
  static constexpr int64_t kBandValues = kMxBlock * kMaxRun;
  // A batch may start at the last scale.
  static constexpr int64_t kScaleCapacity = kMaxRun + kStepValues;

  // A call touches only what it needs of this.
  struct Scratch {
    alignas(kCacheLine)
        uint8_t values[kBandValues * sizeof(float) + kTileRows * kCacheLine + kMinRun * sizeof(float)];
    alignas(kCacheLine) float amax[kScaleCapacity];
    alignas(kCacheLine) float col_amax[kScaleCapacity];
    alignas(kCacheLine) float scales[kScaleCapacity];
    alignas(kCacheLine) float factors[kScaleCapacity];
    alignas(kCacheLine) uint8_t
        stored_scales[2][kTileRows * kMaxRun / kTwoLevelBlock + kStepValues];  // of each side
    ColumnWriter::Scratch columns;
  };

  static int64_t widest_tile(const Plan& plan) {
    return spans_rows(plan) ? lesser(kBandValues / plan.scheme.block, kMaxRun) : kMaxRun;
  }

  BandBuffer(const Kernels& kernels, const Plan& plan, bool keeps_bands, Scratch& scratch)
      : kernels_(kernels), plan_(plan), scratch_(scratch), keeps_bands_(keeps_bands) {}

  void begin_tile(const Tile& tile) {
    tile_ = tile;
    width_ = pad_to(tile.cols, greater<int64_t>(plan_.scheme.block, kStepValues));
    // An odd number of cache lines, so that a column does not crowd into a few cache sets.
    pitch_ = width_ * (widens() ? 4 : byte_size(plan_.source.dtype)) + kCacheLine;
    in_place_ = plan_.source.kind == SourceKind::kMatrix && !keeps_bands_ && width_ == tile.cols &&
                plan_.source.col_factors == nullptr;
  }

  // The most rows that a strip of this tile can have: a power of two.
  int64_t strip_rows() const {
    return std::min<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(kStripValues / width_)),
                             plan_.scheme.block);
  }

  // For each strip in turn: open it, fill its rows' buffers unless it is read in place, and close it. `ahead`
  // is prefetched meanwhile.
  void open(Strip /*strip*/, const Prefetch& ahead) { ahead_ = ahead; }
  bool reads_in_place() const { return in_place_; }
  RowBuffer buffer(Strip strip, int64_t row) const { return {line(strip, row), nullptr}; }

 protected:
  static bool spans_rows(const Plan& plan) { return plan.col.wanted || plan.scheme.square; }

  // The strip's values, with zeros from the tile's last column to `width_`.
  Values values_of(Strip strip) const {
    const Source& source = plan_.source;
    const int64_t size = byte_size(source.dtype);
    if (in_place_)
      return {source.dtype,
              {source.gate.line(tile_.row + strip.row) + tile_.col * size, source.gate.pitch},
              strip.rows,
              width_};
    const OutLines lines{line(strip, strip.row), pitch_};
    for (int64_t row = 0; row < strip.rows && source.col_factors != nullptr; ++row) multiply(lines.line(row));
    const Dtype dtype = source.col_factors != nullptr ? Dtype::kFloat32 : source.dtype;
    for (int64_t row = 0; row < strip.rows && tile_.cols < width_; ++row) {
      std::fill(lines.line(row) + tile_.cols * byte_size(dtype), lines.line(row) + width_ * byte_size(dtype),
                0);
    }
    return {dtype, {lines.data, pitch_}, strip.rows, width_};
  }

  // The band that this strip completes, or one of no rows.
  Strip band_ended_by(Strip strip) const {
    const int64_t first = strip.row & -int64_t{plan_.scheme.block};
    const int64_t end = strip.row + strip.rows;
    return {first, end == first + plan_.scheme.block || end == tile_.rows ? end - first : 0};
  }

  Values band_values(Strip band) const {
    return {plan_.source.dtype, {scratch_.values, pitch_}, band.rows, width_};
  }

  // Replaces a band's values. The result may have more rows.
  Values transform(Strip band) const {
    const Dtype dtype = plan_.source.dtype;
    const OutLines lines{scratch_.values, pitch_};
    const int64_t rows = pad_to(band.rows, kHadamardRows);
    for (int64_t row = band.rows; row < rows; ++row)
      std::fill_n(lines.line(row), width_ * byte_size(dtype), 0);
    for (int64_t row = 0; row < rows; row += kHadamardRows)
      kernels_.hadamard(dtype, {lines.line(row), pitch_}, width_, false);
    return {dtype == Dtype::kBfloat16 ? dtype : Dtype::kFloat32, {lines.data, pitch_}, rows, width_};
  }

  const Kernels& kernels_;
  const Plan& plan_;
  Scratch& scratch_;
  Tile tile_{};
  int64_t width_ = 0;
  Prefetch ahead_{};

 private:
  bool widens() const {
    return plan_.source.col_factors != nullptr ||
           (plan_.col.hadamard && plan_.source.dtype == Dtype::kFloat16);
  }

  uint8_t* line(Strip strip, int64_t row) const {
    return scratch_.values + (keeps_bands_ ? row & (plan_.scheme.block - 1) : row - strip.row) * pitch_;
  }

  void multiply(uint8_t* row) const {
    const int64_t count = std::max(tile_.cols, kMinRun);
    const float* factors = plan_.source.col_factors + tile_.col;
    if (tile_.cols < kMinRun) {
      std::fill(std::copy_n(factors, tile_.cols, scratch_.factors), scratch_.factors + kMinRun, 0.0F);
      factors = scratch_.factors;
    }
    // The products take more room than the values.
    auto* values = reinterpret_cast<uint8_t*>(scratch_.scales);
    std::copy_n(row, count * byte_size(plan_.source.dtype), values);
    kernels_.multiply(plan_.source.dtype, values, factors, count, reinterpret_cast<float*>(row));
  }

  bool keeps_bands_;
  bool in_place_ = false;
  int64_t pitch_ = 0;
};

}  // namespace gatequant::cpu
