#include "cpu/tile_scales.h"

#include <array>
#include <utility>

namespace gatequant::cpu {
namespace {

// Each layout is walked once; which side is const decides the direction.
void move(const uint8_t* dense, uint8_t* placed, int64_t bytes) {
  memcpy(placed, dense, static_cast<size_t>(bytes));
}
void move(uint8_t* dense, const uint8_t* placed, int64_t bytes) {
  memcpy(dense, placed, static_cast<size_t>(bytes));
}

// `placed` has kLines lines' bytes side by side for each column.
template <int kLines, class Dense, class Placed>
void move_zipped(Dense* __restrict dense, int64_t pitch, Placed* __restrict placed, int64_t cols) {
  for (int64_t col = 0; col < cols; ++col) {
    for (int line = 0; line < kLines; ++line)
      move(dense + line * pitch + col, placed + col * kLines + line, 1);
  }
}

// 128 lines of 4 bytes, to or from one swizzled tile.
template <class Dense, class Placed>
void move_swizzled(Lines<Dense> dense, Placed* tile) {
  for (int64_t low = 0; low < kBlock; ++low) {
    for (int64_t line = low; line < kSlab; line += kBlock) {
      move(dense.line(line), tile + swizzle(line, 0, kSlabBlocks), kSlabBlocks);
    }
  }
}

template <class Dense, class Placed>
void move_row_scales(const MxGeometry& g, const GroupTile& tile, Lines<Dense> dense, Placed* scales) {
  const int64_t first = tile.col / kBlock;
  const int64_t end = tile.col + tile.cols == g.cols ? row_scale_width(g) : first + tile.cols / kBlock;
  if (g.layout == Layout::kGemm) {
    for (int64_t block = first; block < end; block += kSlabBlocks) {
      move_swizzled<Dense>({dense.data + block - first, dense.pitch},
                           scales + row_scale_offset(g, tile.span, tile.row, block));
    }
    return;
  }
  const Lines<Placed> placed{scales + row_scale_offset(g, tile.span, tile.row, first), row_scale_width(g)};
  for (int64_t row = 0; row < tile.rows; ++row) move(dense.line(row), placed.line(row), end - first);
}

// Whether the tile is one band, and another tile has the band that it is paired with.
bool shares_its_pair(const GroupTile& tile) {
  const bool second = (tile.row - tile.span.start) / kBlock % 2 == 1;
  return tile.rows <= kBlock && (second || tile.row + tile.rows < tile.span.end);
}

template <class Dense, class Placed>
void move_col_scales(const MxGeometry& g, const GroupTile& tile, Lines<Dense> dense, Placed* scales) {
  const auto place = [&](int64_t band, int64_t col) {
    return scales +
           col_scale_offset(g, tile.span, (tile.row - tile.span.start) / kBlock + band, tile.col + col);
  };
  const int64_t bands = ceil_div(tile.rows, kBlock);
  if (g.layout == Layout::kPlain) {
    for (int64_t band = 0; band < bands; ++band) move(dense.line(band), place(band, 0), tile.cols);
  } else if (g.layout == Layout::kPaired && shares_its_pair(tile)) {
    Placed* placed = place(0, 0);
    for (int64_t col = 0; col < tile.cols; ++col) move(dense.data + col, placed + 2 * col, 1);
  } else if (g.layout == Layout::kPaired) {
    for (int64_t band = 0; band < bands; band += 2)
      move_zipped<2>(dense.line(band), dense.pitch, place(band, 0), tile.cols);
  } else {
    std::array<uint8_t, size_t{kSlab} * kSlabBlocks> zipped;
    for (int64_t col = 0; col < tile.cols; col += kSlab) {
      if constexpr (std::is_const_v<Dense>) {
        move_zipped<kSlabBlocks>(dense.data + col, dense.pitch, zipped.data(), kSlab);
        move_swizzled(InLines{zipped.data(), kSlabBlocks}, place(0, col));
      } else {
        move_swizzled(OutLines{zipped.data(), kSlabBlocks}, place(0, col));
        move_zipped<kSlabBlocks>(dense.data + col, dense.pitch, std::as_const(zipped).data(), kSlab);
      }
    }
  }
}

}  // namespace

void write_row_scales(const MxGeometry& g, const GroupTile& tile, InLines dense, uint8_t* scales) {
  move_row_scales(g, tile, dense, scales);
}

void write_col_scales(const MxGeometry& g, const GroupTile& tile, InLines dense, uint8_t* scales) {
  move_col_scales(g, tile, dense, scales);
}

void read_row_scales(const MxGeometry& g, const GroupTile& tile, OutLines dense, const uint8_t* scales) {
  move_row_scales(g, tile, dense, scales);
}

void read_col_scales(const MxGeometry& g, const GroupTile& tile, OutLines dense, const uint8_t* scales) {
  move_col_scales(g, tile, dense, scales);
}

}  // namespace gatequant::cpu
