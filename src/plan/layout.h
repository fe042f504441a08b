// Where each code, each scale and each padding byte of a side lies. Host and device.
//
// This shifts where it could divide: a signed division costs a GPU several instructions.
#pragma once

#include "plan/plan.h"

namespace gatequant {

// cuBLAS keeps scales in tiles of 128 lines by 4 blocks, in which lines that are 32 apart are neighbours.
inline constexpr int kSwizzleLines = 128;
inline constexpr int kSwizzleBlocks = 4;
inline constexpr int kSwizzleRun = 32;

// In a matrix of scales that is `width` blocks wide.
GQ_HD int64_t swizzle(int64_t line, int64_t block, int64_t width) {
  return ((line >> 7) * (width >> 2) + (block >> 2)) * 512 + (line & 31) * 16 + (line >> 5 & 3) * 4 +
         (block & 3);
}

// `multiple` is a power of two.
GQ_HD int64_t pad_to(int64_t count, int64_t multiple) { return (count + multiple - 1) & -multiple; }

// One group's rows, and how much the groups before it take up.
struct GroupSpan {
  int64_t index = -1;
  int64_t start = 0;
  int64_t end = 0;
  PaddedRows before{};
  PaddedRows after{};  // with this group

  GQ_HD GroupSpan next(const Groups& groups, int64_t next_end) const {
    const int64_t rows = next_end - end;
    return {index + 1,
            end,
            next_end,
            after,
            {after.col_data + pad_to(rows, groups.padding.col_data),
             after.col_scales + pad_to(rows, groups.padding.col_scales),
             after.row_scales + pad_to(rows, groups.padding.row_scales)}};
  }
};

// Calls visit(span) for each group in turn, and returns the last span.
template <class Visit>
GQ_HD GroupSpan for_each_group(const Groups& groups, Visit visit) {
  GroupSpan span;
  for (int64_t group = 0; group < groups.count; ++group) {
    span = span.next(groups, groups.end(group));
    visit(span);
  }
  return span;
}

// These two are for scales of one byte. `row` counts from the top of the matrix, and may run on into the
// group's padding.
GQ_HD int64_t row_scale_offset(const Side& side, const GroupSpan& span, int64_t row, int64_t block) {
  switch (side.scale_order) {
    case ScaleOrder::kPlain:
    case ScaleOrder::kPaired: return row * side.scales_per_row + block;
    case ScaleOrder::kSwizzled:
      return swizzle(span.before.row_scales + row - span.start, block, side.scales_per_row);
  }
  __builtin_unreachable();
}

// `block` counts from the top of the group. It and `col` may run on into the padding.
GQ_HD int64_t col_scale_offset(const Geometry& g, const Side& side, const GroupSpan& span, int64_t block,
                               int64_t col) {
  const int shift = side.block_shift;
  switch (side.scale_order) {
    case ScaleOrder::kPlain: return ((span.start >> shift) + span.index + block) * g.cols + col;
    case ScaleOrder::kPaired:
      return (((span.start >> (shift + 1)) + span.index + (block >> 1)) * g.cols + col) * 2 + (block & 1);
    case ScaleOrder::kSwizzled:
      return (span.before.col_scales >> shift) * pad_to(g.cols, kSwizzleLines) +
             swizzle(col, block, (span.after.col_scales - span.before.col_scales) >> shift);
  }
  __builtin_unreachable();
}

// The first row of a group's float32 scales, where they have a row for each band.
GQ_HD int64_t first_scale_row(const Side& side, const GroupSpan& span) {
  return side.packs_groups ? span.before.col_data >> side.block_shift
                           : (span.start >> side.block_shift) + span.index;
}

GQ_HD bool has_scale_row_per_band(const Side& side) { return side.axis == Axis::kCol || side.one_per_square; }

GQ_HD int64_t float_scale_offset(const Side& side, const GroupSpan& span, int64_t row, int64_t col) {
  if (has_scale_row_per_band(side))
    row = first_scale_row(side, span) + ((row - span.start) >> side.block_shift);
  if (side.axis == Axis::kRow || side.one_per_square) col >>= side.block_shift;
  return side.transposed_scales ? col * side.scale_rows + row : row * side.scale_cols + col;
}

// Of the scale of the value at (row, col), counted in scales.
GQ_HD int64_t scale_offset(const Geometry& g, const Side& side, const GroupSpan& span, int64_t row,
                           int64_t col) {
  if (g.scheme.scale == ScaleKind::kFloat) return float_scale_offset(side, span, row, col);
  return side.axis == Axis::kRow
             ? row_scale_offset(side, span, row, col >> side.block_shift)
             : col_scale_offset(g, side, span, (row - span.start) >> side.block_shift, col);
}

// Which of a side's amaxes and global scales a row is under.
GQ_HD int64_t amax_index(const Geometry& g, const GroupSpan& span, int64_t row) {
  switch (g.amax_scope) {
    case AmaxScope::kTensor: return 0;
    case AmaxScope::kGroup: return span.index;
    case AmaxScope::kRow: return row;
  }
  __builtin_unreachable();
}

// The scales that each column has in a group, padding included.
GQ_HD int64_t col_scale_count(const Geometry& g, const Side& side, const GroupSpan& span) {
  return pad_to((span.end - span.start + g.scheme.block - 1) >> side.block_shift, side.block_multiple);
}

// Where a value's code is: `index` counts values along line `line`.
struct CodePlace {
  int64_t line;
  int64_t index;
};

GQ_HD CodePlace code_place(const Side& side, const GroupSpan& span, int64_t row, int64_t col) {
  if (side.column_major) return {col, span.before.col_data + row - span.start};
  return {row, col};
}

}  // namespace gatequant
