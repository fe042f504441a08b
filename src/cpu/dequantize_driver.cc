#include "cpu/tile_scales.h"

namespace gatequant::cpu {
namespace {

constexpr int64_t kCodePitch = kMaxRun + kCacheLine;

constexpr int64_t kRowScalePitch = kMaxRun / kTwoLevelBlock;

struct Scratch {
  alignas(kCacheLine) uint16_t float16[kMaxRun];
  alignas(kCacheLine) float scales[kMaxRun];
  alignas(kCacheLine) uint8_t stored_scales[kTileRows * kRowScalePitch + kCacheLine];
  alignas(kCacheLine) uint8_t codes[kTileRows * kCodePitch];
  alignas(kCacheLine) uint8_t columns[kMaxRun * kTileRows];
  alignas(kCacheLine) float transformed[kHadamardRows][kCodePitch];
};

class TileDecoder {
 public:
  TileDecoder(const Kernels& kernels, const DequantizePlan& plan)
      : kernels_(kernels),
        plan_(plan),
        side_(plan.side),
        element_(plan.scheme.element),
        // The row side's loops serve a scale for each square too.
        axis_(side_.one_per_square ? Axis::kRow : side_.axis),
        dtype_(side_.hadamard ? Dtype::kFloat32 : plan.dtype),
        stream_(exceeds_cache(plan.rows * plan.cols * (byte_size(plan.dtype) + 1))),
        headroom_(largest(traits(dtype_)) / largest(traits(element_)) / 2),
        widen_{kernels.widen_loop(element_, side_.column_major ? Packing::kLowNibbles : Packing::kAlongRow),
               kernels.widen_loop(element_, side_.column_major ? Packing::kHighNibbles : Packing::kAlongRow)},
        decode_{kernels.decode_loop(dtype_, plan.scheme.scale, axis_, false),
                kernels.decode_loop(dtype_, plan.scheme.scale, axis_, true)} {}

  void decode(Scratch& scratch, const Tile& tile) const {
    const int64_t block = plan_.scheme.block;
    const bool per_band = has_scale_row_per_band(side_);
    const OutLines scales{scratch.stored_scales, per_band ? kMaxRun : kRowScalePitch};
    read_scales(plan_, side_, tile, scales);
    const int64_t rows = side_.hadamard ? pad_to(tile.rows, kHadamardRows) : tile.rows;
    const InLines codes = rows_of_codes(scratch, tile, rows);
    const int64_t scale_count =
        axis_ == Axis::kRow ? (tile.cols + block - 1) >> side_.block_shift : tile.cols;
    const int shift = side_.column_major && traits(element_).bits == 4 ? 1 : 0;
    const int64_t step_bytes = side_.column_major ? 0 : packed_bytes(element_, kStepValues);
    const float unit = float16_unit(element_);

    const bool two_level = side_.global_scale != nullptr;
    bool ordinary = false;
    for (int64_t row = 0; row < rows; ++row) {
      // It changes within a tile only if it is by row, and then the scales are too.
      const float global = two_level ? side_.global_scale[amax_index(plan_, *tile.span, tile.row + row)] : 1;
      if (!per_band || (row & (block - 1)) == 0) {
        const float bound = two_level ? lesser(headroom_ / std::fabs(global), FLT_MAX) : headroom_;
        ordinary =
            kernels_.widen_scales(plan_.scheme.scale, scales.line(per_band ? row >> side_.block_shift : row),
                                  scale_count, bound, scratch.scales) &&
            std::isfinite(global);
      }
      widen_[row % 2](codes.line(row >> shift), tile.cols, scratch.float16);
      decode_[ordinary ? 0 : 1](
          {.float16 = scratch.float16,
           .unit = two_level ? global : unit,
           .scales = scratch.scales,
           .count = tile.cols,
           .prefetch = {{codes.line(std::min(row + 2, rows - 1) >> shift), 0}, step_bytes},
           .out = side_.hadamard ? reinterpret_cast<uint8_t*>(scratch.transformed[row % kHadamardRows])
                                 : output(tile, row),
           .stream = stream_ && !side_.hadamard});
      if (side_.hadamard && row % kHadamardRows == kHadamardRows - 1)
        undo_hadamard(scratch, tile, row + 1 - kHadamardRows);
    }
  }

 private:
  uint8_t* output(const Tile& tile, int64_t row) const {
    return plan_.out.line(tile.row + row) + tile.col * byte_size(plan_.dtype);
  }

  // Where the data is column-major FP4, each line has two rows.
  InLines rows_of_codes(Scratch& scratch, const Tile& tile, int64_t rows) const {
    const CodePlace place = code_place(side_, *tile.span, tile.row, tile.col);
    const InLines stored{side_.data.line(place.line) + packed_bytes(element_, place.index), side_.data.pitch};
    if (!side_.column_major) return stored;
    // Columns are often a power of two apart, where they would push each other out of the cache.
    const int64_t bytes = packed_bytes(element_, pad_to(rows, codes_per_pack(element_)));
    kernels_.gather_lines(stored, tile.cols, bytes, {scratch.columns, kTileRows});
    kernels_.transpose({scratch.columns, kTileRows}, tile.cols, bytes, {scratch.codes, kCodePitch}, false);
    return {scratch.codes, kCodePitch};
  }

  void undo_hadamard(Scratch& scratch, const Tile& tile, int64_t first) const {
    for (float* row : scratch.transformed)
      std::fill(row + tile.cols, row + pad_to(tile.cols, kStepValues), 0.0F);
    kernels_.hadamard(Dtype::kFloat32,
                      {reinterpret_cast<uint8_t*>(scratch.transformed), sizeof scratch.transformed[0]},
                      tile.cols, true);
    for (int64_t row = first; row < std::min(first + kHadamardRows, tile.rows); ++row) {
      kernels_.write_values(plan_.dtype, scratch.transformed[row - first], tile.cols, output(tile, row),
                            stream_);
    }
  }

  const Kernels& kernels_;
  const DequantizePlan& plan_;
  const Side& side_;
  Element element_;
  Axis axis_;
  Dtype dtype_;  // that rows are decoded to
  bool stream_;
  float headroom_;        // a scale under which nothing overflows
  WidenLoop widen_[2];    // for even and odd rows
  DecodeLoop decode_[2];  // ordinary and careful
};

}  // namespace

void dequantize(const Kernels& kernels, const DequantizePlan& plan, const gq_context& context) {
  const TileDecoder decoder(kernels, plan);
  Workers workers(context, plan.rows * plan.cols / 2);  // there is no activation
  const Walk walk = plan.side.column_major ? Walk::kDown : Walk::kAcross;
  const Tiles tiles(plan.groups, {tile_height(plan, plan.side, workers), plan.cols, kMaxRun, walk}, workers);
  GapFiller gaps;
  gaps.add(gap_in(plan.out, tiles.last_group().end, plan.rows, 0, plan.cols * byte_size(plan.dtype)));
  workers.run<Scratch>(tiles.count() + gaps.units(), [&](Scratch& scratch, UnitQueue& queue) {
    while (const std::optional<int64_t> unit = queue.take()) {
      *unit < tiles.count() ? decoder.decode(scratch, tiles[*unit]) : gaps.fill(*unit - tiles.count());
    }
  });
}

}  // namespace gatequant::cpu
