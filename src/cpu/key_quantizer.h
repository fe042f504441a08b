// Measures, scales and encodes keys, for power-of-two scales.
//
// A strip goes from the input to the row side while it is in L1, and leaves its keys, split into bytes, in a
// band-sized buffer in L2 for the column side.
#pragma once

#include "cpu/column_writer.h"
#include "cpu/waiting_band.h"

namespace gatequant::cpu {

class KeyQuantizer {
 public:
  static constexpr int64_t kStripValues = 2 * kMaxRun;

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

  KeyQuantizer(const Kernels& kernels, const Plan& plan, bool stream, Scratch& scratch);

  void begin_tile(const Tile& tile);
  // The most rows that a strip of this tile can have: a power of two.
  int64_t strip_rows() const;

  // For each strip in turn: open it, fill its rows' buffers, and close it. `ahead` is prefetched meanwhile.
  void open(Strip strip, const Prefetch& ahead);
  RowBuffer buffer(Strip strip, int64_t row) const;
  void close(Strip strip);

  // Writes what is left of the last tile.
  void finish();

 private:
  void end_band(int64_t row, int64_t rows);
  void end_tile();

  EncodeJob job_for(Strip strip, BlockScales scales, OutLines data) const;
  // Returns the index of the encoder that these blocks need.
  size_t scale(const uint16_t* amax, int64_t count, const BlockScales& scales) const;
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
