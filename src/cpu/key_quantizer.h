// Measures, scales and encodes keys, for power-of-two scales.
//
// A strip goes from the input to the row side while it is in L1, and leaves its keys, split into bytes, in a
// band-sized buffer in L2 for the column side.
#pragma once

#include <bit>

#include "cpu/column_writer.h"
#include "cpu/tile_scales.h"
#include "cpu/waiting_band.h"

namespace gatequant::cpu {

class KeyQuantizer {
 public:
  static constexpr bool kTakesKeys = true;
  static constexpr int64_t kStripValues = 2 * kMaxRun;

  static bool can_run(const Plan& plan) {
    const Scheme& s = plan.scheme;
    return s.scale == ScaleKind::kPowerOfTwo && s.rule != ScaleRule::kSearch &&
           s.rounding != Rounding::kStochastic && !s.square && !plan.col.hadamard && !plan.row.as_values;
  }
  static int64_t widest_tile(const Plan& /*plan*/) { return kMaxRun; }

  // A call touches only what it needs of this.
  struct Scratch {
    static constexpr int64_t kStripCapacity = kStripValues + kStripMultiple;

    alignas(kCacheLine) uint16_t keys[kStripCapacity];
    alignas(kCacheLine) uint16_t row_amax[kStripCapacity / kMxBlock + kStepValues];
    alignas(kCacheLine) uint8_t row_cutoffs[kStripCapacity / kMxBlock + kStepValues];
    alignas(kCacheLine) uint16_t col_amax[kMaxRun];
    alignas(kCacheLine) uint8_t col_cutoffs[kMaxRun];
    alignas(kCacheLine) uint8_t col_scales[kTileRows / kMxBlock * kMaxRun];
    alignas(kCacheLine) uint8_t row_scales[kTileRows * kMaxRun / kMxBlock + kStepValues];
    alignas(kCacheLine) uint8_t fields[kMxBlock * kMaxRun * kFieldBytes];
    alignas(kCacheLine) uint16_t subnormal_keys[kMxBlock * kMaxRun + kMinRun];
    ColumnWriter::Scratch columns;
  };

  KeyQuantizer(const Kernels& kernels, const Plan& plan, bool stream, Scratch& scratch)
      : kernels_(kernels),
        plan_(plan),
        scratch_(scratch),
        encoders_(kernels.encoders(plan.scheme.element, plan.scheme.rounding)),
        stream_(stream),
        columns_(kernels, plan, stream, scratch.columns) {}

  void begin_tile(const Tile& tile) {
    tile_ = tile;
    width_ = pad_to(tile.cols, greater<int64_t>(plan_.row.block_multiple * kMxBlock, kStepValues));
  }

  // The most rows that a strip of this tile can have: a power of two.
  int64_t strip_rows() const {
    return std::min<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(kStripValues / width_)), kMxBlock);
  }

  // For each strip in turn: open it, fill its rows' buffers, and close it. `ahead` is prefetched meanwhile.
  void open(Strip strip, const Prefetch& ahead) {
    if (plan_.col.wanted && strip.row % kMxBlock == 0) std::fill_n(scratch_.col_amax, width_, 0);
    ahead_ = ahead;
    if (waiting_.empty()) return;
    // The two sides each prefetch half of every row.
    ahead_.bytes /= 2;
    waiting_.drain((strip.row % kMxBlock + strip.rows) * width_ + kMinRun, ahead_);
    ahead_.rows.data += width_ / kStepValues * ahead_.bytes;
  }

  bool reads_in_place() const { return false; }

  RowBuffer buffer(Strip strip, int64_t row) const {
    return {reinterpret_cast<uint8_t*>(scratch_.keys + (row - strip.row) * width_),
            scratch_.subnormal_keys + row % kMxBlock * width_};
  }

  void close(Strip strip) {
    const int64_t count = strip.rows * width_;
    for (int64_t start = 0; tile_.cols < width_ && start < count; start += width_) {
      std::fill(scratch_.keys + start + tile_.cols, scratch_.keys + start + width_, 0);
    }
    std::fill(scratch_.keys + count, scratch_.keys + round_up(count, kStripMultiple), 0);
    kernels_.measure(scratch_.keys, count, width_, plan_.row.wanted ? scratch_.row_amax : nullptr,
                     plan_.col.wanted ? scratch_.col_amax : nullptr);
    const BlockScales scales{scratch_.row_scales + strip.row * row_blocks(), scratch_.row_cutoffs};
    const EncodeLoop loop = plan_.row.wanted
                                ? encoders_.rows[scale(scratch_.row_amax, count / kMxBlock, scales)]
                                : kernels_.split_keys;
    EncodeJob job = job_for(strip, scales, plan_.row.data);
    job.prefetch = ahead_;
    loop(job);

    const int64_t end = strip.row + strip.rows;
    const int64_t band = strip.row / kMxBlock * kMxBlock;
    if (plan_.col.wanted && (end == band + kMxBlock || end == tile_.rows)) end_band(band, end - band);
    if (end == tile_.rows) end_tile();
  }

  // Writes what is left of the last tile.
  void finish() {
    waiting_.drain();
    columns_.flush();
  }

 private:
  void end_band(int64_t row, int64_t rows) {
    waiting_.drain();
    const BlockScales scales{scratch_.col_scales + row / kMxBlock * width_, scratch_.col_cutoffs};
    EncodeJob job = job_for({row, rows}, scales, plan_.col.column_major ? OutLines{} : plan_.col.data);
    if (plan_.col.column_major) {
      job.out = columns_.add_band(tile_, row, rows);
      job.cols = round_up(tile_.cols, kStepValues);
      job.pack = job.stream = false;
    }
    waiting_.hold(encoders_.columns[scale(scratch_.col_amax, width_, scales)], job);
  }

  void end_tile() {
    if (plan_.row.wanted) {
      uint8_t* dense = scratch_.row_scales;
      if (plan_.row.scale_order == ScaleOrder::kSwizzled)
        std::fill(dense + tile_.rows * row_blocks(), dense + kTileRows * row_blocks(), 0);
      write_scales(plan_, plan_.row, tile_, {dense, row_blocks()});
    }
    if (plan_.col.wanted) {
      uint8_t* dense = scratch_.col_scales;
      const int64_t bands = ceil_div(tile_.rows, kMxBlock);
      std::fill(dense + bands * width_, dense + pad_to(bands, plan_.col.block_multiple) * width_, 0);
      write_scales(plan_, plan_.col, tile_, {dense, width_});
    }
  }

  EncodeJob job_for(Strip strip, BlockScales scales, OutLines data) const {
    const int64_t in_band = strip.row % kMxBlock * width_;
    if (data.data != nullptr)
      data.data = data.line(tile_.row + strip.row) + packed_bytes(plan_.scheme.element, tile_.col);
    return {
        .rows = strip.rows,
        .cols = tile_.cols,
        .width = width_,
        .keys = scratch_.keys,
        .subnormal_keys = plan_.source.dtype == Dtype::kFloat32 ? scratch_.subnormal_keys + in_band : nullptr,
        .fields = plan_.col.wanted ? scratch_.fields + in_band * kFieldBytes : nullptr,
        .scales = scales,
        .out = data,
        .prefetch = {},
        .pack = true,
        .stream = stream_};
  }

  // Returns the index of the encoder that these blocks need.
  size_t scale(const uint16_t* amax, int64_t count, const BlockScales& scales) const {
    return static_cast<size_t>(
        kernels_.scale_blocks(plan_.scheme.element, plan_.scheme.rule, amax, count, scales));
  }

  int64_t row_blocks() const { return width_ / kMxBlock; }

  const Kernels& kernels_;
  const Plan& plan_;
  Scratch& scratch_;
  Encoders encoders_;
  bool stream_;
  ColumnWriter columns_;
  WaitingBand waiting_;

  Tile tile_{};
  int64_t width_ = 0;
  Prefetch ahead_{};  // what is left for the row side to prefetch
};

}  // namespace gatequant::cpu
