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

// Offsets count scales. `row` counts from the top of the matrix, and may run on into the group's padding.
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

GQ_HD int64_t scale_offset(const Geometry& g, const Side& side, const GroupSpan& span, int64_t row,
                           int64_t col) {
  return side.axis == Axis::kRow
             ? row_scale_offset(side, span, row, col >> side.block_shift)
             : col_scale_offset(g, side, span, (row - span.start) >> side.block_shift, col);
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

// Output bytes that belong to no group, and must be zeroed: `lines` runs of `bytes` each.
struct Gap {
  OutLines start;
  int64_t lines;
  int64_t bytes;
};

GQ_HD Gap gap_in(OutLines whole, int64_t first_line, int64_t end_line, int64_t first_byte, int64_t end_byte) {
  if (first_line >= end_line || first_byte >= end_byte) return {};
  return {{whole.line(first_line) + first_byte, whole.pitch}, end_line - first_line, end_byte - first_byte};
}

// The column scales between a group's and the next group's, or the end of the tensor.
GQ_HD Gap gap_after_group(const Plan& plan, const GroupSpan& span) {
  const Side& side = plan.col;
  if (!side.wanted) return {};
  const int64_t size = scale_size(plan.scheme.scale);
  const int64_t next = col_scale_offset(plan, side, span.next(plan.groups, span.end), 0, 0);
  // Groups of padded data have their scales end to end.
  const int64_t used =
      side.column_major ? next : col_scale_offset(plan, side, span, col_scale_count(plan, side, span), 0);
  return gap_in({side.scales, 0}, 0, 1, used * size,
                span.index + 1 < plan.groups.count ? next * size : side.scale_bytes);
}

GQ_HD Gap data_after(const Geometry& g, const Side& side, const GroupSpan& last) {
  if (!side.column_major) return gap_in(side.data, last.end, side.lines, 0, side.line_bytes);
  return gap_in(side.data, 0, side.lines, last.after.col_data * traits(g.scheme.element).bits >> 3,
                side.line_bytes);
}

// Calls visit(gap) for all else that lies past the last group.
template <class Visit>
GQ_HD void for_each_final_gap(const Plan& plan, const GroupSpan& last, Visit visit) {
  if (plan.row.wanted) {
    visit(data_after(plan, plan.row, last));
    const int64_t used = row_scale_offset(plan.row, last.next(plan.groups, last.end), last.end, 0);
    visit(gap_in({plan.row.scales, 0}, 0, 1, used * scale_size(plan.scheme.scale), plan.row.scale_bytes));
  }
  if (plan.col.wanted) visit(data_after(plan, plan.col, last));
  if (plan.row_weight_grad != nullptr) {
    const OutLines bytes{reinterpret_cast<uint8_t*>(plan.row_weight_grad), 0};
    visit(gap_in(bytes, 0, 1, last.end * int64_t{sizeof(float)}, plan.rows * int64_t{sizeof(float)}));
  }
}

}  // namespace gatequant
