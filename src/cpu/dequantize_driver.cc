#include "cpu/drivers.h"
#include "cpu/tile_scales.h"

namespace gatequant::cpu {
namespace {

constexpr int64_t kMaxWidth = 2048;
constexpr int64_t kCodePitch = kMaxWidth + kCacheLine;

struct Scratch {
  alignas(kCacheLine) uint8_t scales[std::max<int64_t>(kSlab / kBlock, kSlabBlocks) * kMaxWidth];
  alignas(kCacheLine) uint8_t codes[kSlab * kCodePitch];
};

void dequantize_tile(const Kernels& kernels, const DequantizePlan& plan, Scratch& scratch,
                     const GroupTile& tile, bool stream) {
  const MxGeometry& g = plan.geometry;
  const bool by_row = plan.axis == Axes::kRow;
  const OutLines scales{scratch.scales, by_row ? kMaxWidth / kBlock : kMaxWidth};
  (by_row ? read_row_scales : read_col_scales)(g, tile, scales, plan.side.scales);

  const int64_t packed = values_per_byte(g.format);
  const CodePlace place = code_place(g, plan.axis, tile.span, tile.row, tile.col);
  const InLines stored{plan.side.data.line(place.line) + place.index / packed, plan.side.data.pitch};
  const OutLines turned{scratch.codes, kCodePitch};
  const bool column_major = !by_row && g.layout == Layout::kGemm;
  if (column_major) kernels.transpose(stored, tile.cols, ceil_div(tile.rows, packed), turned, false);

  const DecodeLoop loop = kernels.decode_loop(plan.dtype, plan.axis);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Packing down = row % 2 == 0 ? Packing::kLowNibbles : Packing::kHighNibbles;
    const Packing fp4 = column_major ? down : Packing::kPairs;
    loop({.format = g.format,
          .packing = packed == 1 ? Packing::kBytes : fp4,
          .codes = column_major ? turned.line(row / packed) : stored.line(row),
          .scales = scales.line(by_row ? row : row / kBlock),
          .count = tile.cols,
          .out = plan.out.line(tile.row + row) + tile.col * byte_size(plan.dtype),
          .stream = stream});
  }
}

}  // namespace

void drive(const Kernels& kernels, const DequantizePlan& plan, const gq_context& context) {
  const MxGeometry& g = plan.geometry;
  Workers workers(context, g.rows * g.cols);
  const GroupTiles tiles(g, kMaxWidth, workers);
  const int64_t row_bytes = g.cols * byte_size(plan.dtype);
  GapFiller gaps;
  gaps.add(gap_in(plan.out, tiles.last_group().end, g.rows, 0, row_bytes));
  const bool stream = exceeds_cache(g.rows * (row_bytes + g.cols)) && is_line_aligned(plan.out);
  workers.for_each<Scratch>(tiles.count() + gaps.units(), [&](Scratch& scratch, int64_t unit) {
    if (unit >= tiles.count()) return gaps.fill(unit - tiles.count());
    dequantize_tile(kernels, plan, scratch, tiles.tile(unit), stream);
  });
}

}  // namespace gatequant::cpu
