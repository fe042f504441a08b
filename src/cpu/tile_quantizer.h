// Takes one worker's tiles through the MX pipeline.
//
// A strip of a few rows goes from the input to the row side while it is in L1, and leaves its parts in a
// band-sized buffer in L2. A band's column side is known only at its end, and is encoded strip by strip as
// the next band takes its place, so that reading and writing go on at an even pace.
#pragma once

#include "cpu/key_maker.h"
#include "cpu/tiles.h"
#include "numerics/row_sum.h"

namespace gatequant::cpu {

inline constexpr int64_t kMaxTileWidth = kMaxRun;

// What all of a call's workers share.
struct MxPipeline {
  const Kernels& kernels;
  const MxPlan& plan;
  KeyMaker key_maker;
  Encoders encoders;
  bool stream;
};

class TileQuantizer {
  static constexpr int64_t kStripValues = 4096;
  static constexpr int64_t kStripCapacity = std::max(kStripValues, kMaxTileWidth) + kStripMultiple;
  // An odd number of cache lines, so that a column of the tile does not crowd into a few cache sets.
  static constexpr int64_t kCodePitch = kMaxTileWidth + kCacheLine;

 public:
  // A call touches only what it needs of this.
  struct Scratch {
    KeyScratch source;
    alignas(kCacheLine) uint16_t keys[kStripCapacity];
    alignas(kCacheLine) uint16_t row_amax[kStripCapacity / kBlock + kVectorBytes];
    alignas(kCacheLine) uint8_t row_floors[kStripCapacity / kBlock + kVectorBytes];
    alignas(kCacheLine) uint16_t col_amax[kMaxTileWidth];
    alignas(kCacheLine) uint8_t col_floors[kMaxTileWidth];
    alignas(kCacheLine) uint8_t col_scales[kSlabBlocks * kMaxTileWidth];
    alignas(kCacheLine) uint8_t row_scales[kSlab * kMaxTileWidth / kBlock + kVectorBytes];
    alignas(kCacheLine) uint8_t parts[kBlock * kMaxTileWidth * kMaxPartBytes];
    alignas(kCacheLine) uint16_t lifted[kBlock * kMaxTileWidth + kMinRun];
    alignas(kCacheLine) uint8_t col_codes[kSlab * kCodePitch];
    alignas(kCacheLine) float weight_sums[kSlab][kSumLanes];
  };

  TileQuantizer(const MxPipeline& pipeline, Scratch& scratch);

  // `next` is the start of the tile that this worker will most likely do after this one.
  void quantize(const GroupTile& tile, Position next);
  // Writes what is left of the last tile.
  void finish();

 private:
  // Rows count from the top of the tile.
  void quantize_strip(int64_t row, int64_t rows);
  void make_keys(int64_t first, int64_t rows, Position later);
  void end_band(int64_t row, int64_t rows);
  void encode_waiting_rows(int64_t values, const Prefetch& prefetch);
  void write_scales();
  void write_column_major();

  EncodeJob job_for(int64_t row, int64_t rows, BlockScales scales, OutLines data) const;
  // Returns the index of the encoder that these blocks need.
  size_t scale(const uint16_t* amax, int64_t count, const BlockScales& scales) const;
  bool is_gemm() const { return plan_.geometry.layout == Layout::kGemm; }
  int64_t packed() const { return values_per_byte(plan_.geometry.format); }
  int64_t row_blocks() const { return width_ / kBlock; }

  const MxPipeline& pipeline_;
  const Kernels& kernels_;
  const MxPlan& plan_;
  Scratch& scratch_;

  GroupTile tile_{};
  Position next_{};
  int64_t width_ = 0;
  int64_t strip_rows_ = 0;

  // The rows of the last band whose column side is still to be encoded.
  EncodeJob waiting_{};
  EncodeLoop waiting_loop_ = nullptr;
  int64_t values_freed_ = 0;  // at the start of the band buffer
};

}  // namespace gatequant::cpu
