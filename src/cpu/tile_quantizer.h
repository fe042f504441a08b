// Takes the keys of one worker's tiles through the rest of the MX pipeline.
//
// A strip of a few rows goes from the input to the row side while it is in L1, and leaves its fields in a
// band-sized buffer in L2. A band's column side is known only at its end, and is encoded strip by strip as
// the next band takes its place, so that reading and writing go on at an even pace.
#pragma once

#include "cpu/column_writer.h"

namespace gatequant::cpu {

// What all of a call's workers share.
struct MxPipeline {
  const Kernels& kernels;
  const MxPlan& plan;
  Encoders encoders;
  bool stream;
};

// A few rows of one band. `row` counts from the top of the tile.
struct Strip {
  int64_t row;
  int64_t rows;
};

class TileQuantizer {
 public:
  static constexpr int64_t kStripValues = 2 * kMaxRun;

  // A call touches only what it needs of this.
  struct Scratch {
    static constexpr int64_t kStripCapacity = kStripValues + kStripMultiple;

    alignas(kCacheLine) uint16_t keys[kStripCapacity];
    alignas(kCacheLine) uint16_t row_amax[kStripCapacity / kBlock + kStepValues];
    alignas(kCacheLine) uint8_t row_floors[kStripCapacity / kBlock + kStepValues];
    alignas(kCacheLine) uint16_t col_amax[kMaxRun];
    alignas(kCacheLine) uint8_t col_floors[kMaxRun];
    alignas(kCacheLine) uint8_t col_scales[kSlabBlocks * kMaxRun];
    alignas(kCacheLine) uint8_t row_scales[kSlab * kMaxRun / kBlock + kStepValues];
    alignas(kCacheLine) uint8_t fields[kBlock * kMaxRun * kFieldBytes];
    alignas(kCacheLine) uint16_t lifted[kBlock * kMaxRun + kMinRun];
    ColumnWriter::Scratch columns;
  };

  TileQuantizer(const MxPipeline& pipeline, Scratch& scratch);

  void begin_tile(const GroupTile& tile);
  // The most rows that a strip of this tile can have: a power of two.
  int64_t strip_rows() const;

  // For each strip in turn: open it, write its rows' keys, and close it. `ahead` is prefetched meanwhile.
  void open(Strip strip, const Prefetch& ahead);
  KeyRow keys(Strip strip, int64_t row) const;
  void close(Strip strip);

  // Writes what is left of the last tile.
  void finish();

 private:
  void end_band(int64_t row, int64_t rows);
  void encode_waiting_rows(int64_t values, const Prefetch& prefetch);
  void write_scales();

  EncodeJob job_for(Strip strip, BlockScales scales, OutLines data) const;
  // Returns the index of the encoder that these blocks need.
  size_t scale(const uint16_t* amax, int64_t count, const BlockScales& scales) const;
  bool is_gemm() const { return plan_.geometry.layout == Layout::kGemm; }
  int64_t row_blocks() const { return width_ / kBlock; }

  const MxPipeline& pipeline_;
  const Kernels& kernels_;
  const MxPlan& plan_;
  Scratch& scratch_;
  ColumnWriter columns_;

  GroupTile tile_{};
  int64_t width_ = 0;
  Prefetch ahead_{};  // what is left for the row side to prefetch

  // The rows of the last band whose column side is still to be encoded.
  EncodeJob waiting_{};
  EncodeLoop waiting_loop_ = nullptr;
  int64_t values_freed_ = 0;  // at the start of the band buffer
};

}  // namespace gatequant::cpu
