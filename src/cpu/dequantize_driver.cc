#include "cpu/drivers.h"
#include "cpu/tile_scales.h"

namespace gatequant::cpu {
namespace {

constexpr int64_t kCodePitch = kMaxRun + kCacheLine;

struct Scratch {
  alignas(kCacheLine) uint16_t float16[kMaxRun];
  alignas(kCacheLine) float scales[kMaxRun];
  alignas(kCacheLine) uint8_t scale_bytes[kSlabBlocks * kMaxRun];
  alignas(kCacheLine) uint8_t codes[kSlab * kCodePitch];
  alignas(kCacheLine) uint8_t columns[kMaxRun * kSlab];
};

class TileDecoder {
 public:
  TileDecoder(const Kernels& kernels, const DequantizePlan& plan)
      : kernels_(kernels),
        plan_(plan),
        g_(plan.geometry),
        packed_(values_per_byte(g_.format)),
        column_major_(plan.axis == Axes::kCol && g_.layout == Layout::kGemm),
        stream_(exceeds_cache(g_.rows * g_.cols * (byte_size(plan.dtype) + 1))),
        widen_{kernels.widen_loop(g_.format, column_major_ ? Packing::kLowNibbles : Packing::kPairs),
               kernels.widen_loop(g_.format, column_major_ ? Packing::kHighNibbles : Packing::kPairs)},
        decode_(kernels.decode_loop(plan.dtype, plan.axis)) {}

  bool is_column_major() const { return column_major_; }

  void decode(Scratch& scratch, const GroupTile& tile) const {
    const bool by_row = plan_.axis == Axes::kRow;
    const OutLines scales{scratch.scale_bytes, by_row ? kMaxRun / kBlock : kMaxRun};
    (by_row ? read_row_scales : read_col_scales)(g_, tile, scales, plan_.side.scales);

    const CodePlace place = code_place(g_, plan_.axis, tile.span, tile.row, tile.col);
    const InLines stored{plan_.side.data.line(place.line) + place.index / packed_, plan_.side.data.pitch};
    const OutLines turned{scratch.codes, kCodePitch};
    if (column_major_) {
      // Columns are often a power of two apart, where they would push each other out of the cache.
      const int64_t bytes = ceil_div(tile.rows, packed_);
      kernels_.gather_lines(stored, tile.cols, bytes, {scratch.columns, kSlab});
      kernels_.transpose({scratch.columns, kSlab}, tile.cols, bytes, turned, false);
    }

    for (int64_t row = 0; row < tile.rows; ++row) {
      if (by_row) {
        kernels_.widen_scales(scales.line(row), ceil_div(tile.cols, kBlock), scratch.scales);
      } else if (row % kBlock == 0) {
        kernels_.widen_scales(scales.line(row / kBlock), tile.cols, scratch.scales);
      }
      widen_[row % 2](column_major_ ? turned.line(row / packed_) : stored.line(row), tile.cols,
                      scratch.float16);
      const InLines later{stored.line(std::min(row + 2, tile.rows - 1)), 0};
      decode_({.float16 = scratch.float16,
               .unit = g_.format == Format::kE4M3 ? 256.0F : 1.0F,
               .scales = scratch.scales,
               .count = tile.cols,
               .prefetch = column_major_ ? Prefetch{} : Prefetch{later, kStepValues / packed_},
               .out = plan_.out.line(tile.row + row) + tile.col * byte_size(plan_.dtype),
               .stream = stream_});
    }
  }

 private:
  const Kernels& kernels_;
  const DequantizePlan& plan_;
  const MxGeometry& g_;
  int64_t packed_;
  bool column_major_;
  bool stream_;
  WidenLoop widen_[2];  // for even and odd rows
  DecodeLoop decode_;
};

}  // namespace

void drive(const Kernels& kernels, const DequantizePlan& plan, const gq_context& context) {
  const MxGeometry& g = plan.geometry;
  const TileDecoder decoder(kernels, plan);
  Workers workers(context, g.rows * g.cols / 2);  // there is no activation
  const GroupTiles tiles(g, g.cols, kMaxRun, decoder.is_column_major() ? Walk::kDown : Walk::kAcross,
                         workers);
  GapFiller gaps;
  gaps.add(gap_in(plan.out, tiles.last_group().end, g.rows, 0, g.cols * byte_size(plan.dtype)));
  workers.for_each<Scratch>(tiles.count() + gaps.units(), [&](Scratch& scratch, int64_t unit) {
    if (unit >= tiles.count()) return gaps.fill(unit - tiles.count());
    decoder.decode(scratch, tiles.tile(unit));
  });
}

}  // namespace gatequant::cpu
