// The output bytes that belong to no group, and must be zeroed. Host and device.
#pragma once

#include "plan/layout.h"

namespace gatequant {

// `lines` runs of `bytes` each.
struct Gap {
  OutLines start;
  int64_t lines;
  int64_t bytes;
};

GQ_HD Gap gap_in(OutLines whole, int64_t first_line, int64_t end_line, int64_t first_byte, int64_t end_byte) {
  if (first_line >= end_line || first_byte >= end_byte) return {};
  return {{whole.line(first_line) + first_byte, whole.pitch}, end_line - first_line, end_byte - first_byte};
}

GQ_HD Gap floats_from(float* floats, int64_t first, int64_t end) {
  return gap_in({reinterpret_cast<uint8_t*>(floats), 0}, 0, 1, 4 * first, 4 * end);
}

GQ_HD Gap float_scale_gap(const Side& side, int64_t first_row, int64_t end_row, int64_t first_col) {
  return side.transposed_scales ? gap_in({side.scales, 4 * side.scale_rows}, first_col, side.scale_cols,
                                         4 * first_row, 4 * end_row)
                                : gap_in({side.scales, 4 * side.scale_cols}, first_row, end_row,
                                         4 * first_col, 4 * side.scale_cols);
}

// A side's scales between a group's and the next group's, or the end of the tensor.
GQ_HD Gap gap_after_group(const Geometry& g, const Side& side, const GroupSpan& span) {
  if (side.scale_bytes == 0 || !has_scale_row_per_band(side)) return {};
  const GroupSpan next = span.next(g.groups, span.end);
  const bool is_last = next.index == g.groups.count;
  if (g.scheme.scale == ScaleKind::kFloat) {
    const int64_t used = first_scale_row(side, span) + col_scale_count(g, side, span);
    return float_scale_gap(side, used, is_last ? side.scale_rows : first_scale_row(side, next), 0);
  }
  const int64_t end = col_scale_offset(g, side, next, 0, 0);
  // Groups of padded data have their scales end to end.
  const int64_t used =
      side.column_major ? end : col_scale_offset(g, side, span, col_scale_count(g, side, span), 0);
  return gap_in({side.scales, 0}, 0, 1, used, is_last ? side.scale_bytes : end);
}

GQ_HD Gap data_after(const Geometry& g, const Side& side, const GroupSpan& last) {
  if (!side.column_major) return gap_in(side.data, last.end, side.lines, 0, side.line_bytes);
  return gap_in(side.data, 0, side.lines, packed_bytes(g.scheme.element, last.after.col_data),
                side.line_bytes);
}

// The row side's scales past the last group; for square blocks, the columns that pad each row of scales.
GQ_HD Gap row_scales_after(const Geometry& g, const Side& side, const GroupSpan& last) {
  if (side.scale_bytes == 0) return {};
  if (side.one_per_square)
    return float_scale_gap(side, 0, side.scale_rows, (g.cols + g.scheme.block - 1) >> side.block_shift);
  if (g.scheme.scale == ScaleKind::kFloat) return float_scale_gap(side, last.end, side.scale_rows, 0);
  return gap_in({side.scales, 0}, 0, 1, row_scale_offset(side, last.next(g.groups, last.end), last.end, 0),
                side.scale_bytes);
}

// Calls visit(gap) for all that gap_after_group() leaves, but for amaxes and global scales.
template <class Visit>
GQ_HD void for_each_final_gap(const Plan& plan, const GroupSpan& last, Visit visit) {
  if (plan.row.wanted) {
    visit(data_after(plan, plan.row, last));
    visit(row_scales_after(plan, plan.row, last));
  }
  if (plan.col.wanted) visit(data_after(plan, plan.col, last));
  if (plan.row_weight_grad != nullptr) visit(floats_from(plan.row_weight_grad, last.end, plan.rows));
}

}  // namespace gatequant
