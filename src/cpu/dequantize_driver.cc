#include "cpu/tile_scales.h"

namespace gatequant::cpu {
namespace {

constexpr int64_t kCodePitch = kMaxRun + kCacheLine;

struct Scratch {
  alignas(kCacheLine) uint16_t float16[kMaxRun];
  alignas(kCacheLine) float scales[kMaxRun];
  alignas(kCacheLine) uint8_t scale_bytes[kTileRows / kMxBlock * kMaxRun];
  alignas(kCacheLine) uint8_t codes[kTileRows * kCodePitch];
  alignas(kCacheLine) uint8_t columns[kMaxRun * kTileRows];
};

class TileDecoder {
 public:
  TileDecoder(const Kernels& kernels, const DequantizePlan& plan)
      : kernels_(kernels),
        plan_(plan),
        element_(plan.scheme.element),
        packed_(values_per_byte(element_)),
        column_major_(plan.side.column_major),
        stream_(exceeds_cache(plan.rows * plan.cols * (byte_size(plan.dtype) + 1))),
        large_scale_(static_cast<uint8_t>(
            lesser(kScaleBias + 1 + traits(plan.dtype).emax() - traits(element_).emax(), kNanScale))),
        widen_{kernels.widen_loop(element_, column_major_ ? Packing::kLowNibbles : Packing::kPairs),
               kernels.widen_loop(element_, column_major_ ? Packing::kHighNibbles : Packing::kPairs)},
        decode_{kernels.decode_loop(plan.dtype, plan.side.axis, false),
                kernels.decode_loop(plan.dtype, plan.side.axis, true)} {}

  void decode(Scratch& scratch, const Tile& tile) const {
    const bool by_row = plan_.side.axis == Axis::kRow;
    const OutLines scales{scratch.scale_bytes, by_row ? kMaxRun / kMxBlock : kMaxRun};
    read_scales(plan_, plan_.side, tile, scales);

    const CodePlace place = code_place(plan_.side, *tile.span, tile.row, tile.col);
    const InLines stored{plan_.side.data.line(place.line) + place.index / packed_, plan_.side.data.pitch};
    const OutLines turned{scratch.codes, kCodePitch};
    if (column_major_) {
      // Columns are often a power of two apart, where they would push each other out of the cache.
      const int64_t bytes = ceil_div(tile.rows, packed_);
      kernels_.gather_lines(stored, tile.cols, bytes, {scratch.columns, kTileRows});
      kernels_.transpose({scratch.columns, kTileRows}, tile.cols, bytes, turned, false);
    }

    bool may_overflow = false;
    for (int64_t row = 0; row < tile.rows; ++row) {
      if (by_row) {
        may_overflow = kernels_.widen_scales(scales.line(row), ceil_div(tile.cols, kMxBlock), large_scale_,
                                             scratch.scales);
      } else if (row % kMxBlock == 0) {
        may_overflow =
            kernels_.widen_scales(scales.line(row / kMxBlock), tile.cols, large_scale_, scratch.scales);
      }
      widen_[row % 2](column_major_ ? turned.line(row / packed_) : stored.line(row), tile.cols,
                      scratch.float16);
      const InLines later{stored.line(std::min(row + 2, tile.rows - 1)), 0};
      decode_[may_overflow ? 1 : 0](
          {.float16 = scratch.float16,
           .unit = element_ == Element::kE4M3 ? 256.0F : 1.0F,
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
  Element element_;
  int64_t packed_;
  bool column_major_;
  bool stream_;
  uint8_t large_scale_;   // from here on, a finite element can overflow the dtype
  WidenLoop widen_[2];    // for even and odd rows
  DecodeLoop decode_[2];  // without and with saturation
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
