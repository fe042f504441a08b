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
                     const GroupSpan& span, const Tile& tile, bool stream) {
  const MxGeometry& g = plan.geometry;
  const bool by_row = plan.axis == Axes::kRow;
  const OutLines scales{scratch.scales, by_row ? kMaxWidth / kBlock : kMaxWidth};
  (by_row ? read_row_scales : read_col_scales)(g, span, tile, scales, plan.side.scales);

  const int64_t packed = values_per_byte(g.format);
  const CodePlace place = code_place(g, plan.axis, span, tile.row, tile.col);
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
  const Slabs slabs(g.groups);
  const int64_t row_bytes = g.cols * byte_size(plan.dtype);
  GapFiller gaps;
  gaps.add(gap_in(plan.out, slabs.groups().back().end, g.rows, 0, row_bytes));
  const bool stream = exceeds_cache(g.rows * (row_bytes + g.cols)) && is_line_aligned(plan.out);
  Workers workers(context, g.rows * g.cols);
  const ColumnSplit split(g.cols, kMaxWidth, slabs.count(), workers);
  const int64_t tiles = slabs.count() * split.count();
  workers.run<Scratch>(kernels, tiles + gaps.units(), [&](Scratch& scratch, int64_t unit) {
    if (unit >= tiles) return gaps.fill(unit - tiles);
    const int64_t slab = unit / split.count();
    dequantize_tile(kernels, plan, scratch, slabs.group_of(slab),
                    slabs.tile(slab, split, unit % split.count()), stream);
  });
}

}  // namespace gatequant::cpu
