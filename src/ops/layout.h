// Where each scale and each padding byte of an MX result lies. Host and device.
#pragma once

#include "ops/plans.h"

namespace gatequant {

// One group's rows, and how much the groups before it take up.
struct GroupSpan {
  int64_t index;
  int64_t start;
  int64_t end;
  int64_t bands_before;
  int64_t slabs_before;

  GQ_HD int64_t bands() const { return ceil_div(end - start, kBlock); }
  GQ_HD int64_t slabs() const { return ceil_div(end - start, kSlab); }
  GQ_HD int64_t padded_start() const { return bands_before * kBlock; }
  GQ_HD int64_t padded_end() const { return (bands_before + bands()) * kBlock; }
  GQ_HD GroupSpan next(int64_t next_end) const {
    return {index + 1, end, next_end, bands_before + bands(), slabs_before + slabs()};
  }
};

// Calls visit(span) for each group in turn, and returns the last span.
template <class Visit>
GQ_HD GroupSpan for_each_group(const Groups& groups, Visit visit) {
  GroupSpan span{-1, 0, 0, 0, 0};
  for (int64_t group = 0; group < groups.count; ++group) {
    span = span.next(groups.end(group));
    visit(span);
  }
  return span;
}

// The offsets below shift where they could divide: a signed division costs a GPU several instructions.
static_assert(kBlock == 1 << 5);

// cuBLAS's layout for a matrix of scales that is `width` wide: tiles of 128 x 4.
GQ_HD int64_t swizzle(int64_t r, int64_t c, int64_t width) {
  return ((r >> 7) * ((width + 3) >> 2) + (c >> 2)) * 512 + (r & 31) * 16 + (r >> 5 & 3) * 4 + (c & 3);
}

// The scales that a row has, padding included.
GQ_HD int64_t row_scale_width(const MxGeometry& g) {
  const int64_t blocks = (g.cols + kBlock - 1) >> 5;
  const int64_t spare = g.layout == Layout::kPlain ? 0 : g.layout == Layout::kPaired ? 1 : kSlabBlocks - 1;
  return (blocks + spare) & ~spare;
}

// `row` counts from the top of the matrix. In the gemm layout it may run on to the end of its slab.
GQ_HD int64_t row_scale_offset(const MxGeometry& g, const GroupSpan& span, int64_t row, int64_t block) {
  if (g.layout != Layout::kGemm) return row * row_scale_width(g) + block;
  return swizzle(span.slabs_before * kSlab + row - span.start, block, row_scale_width(g));
}

// `band` counts from the top of the group. It may run on to the end of its pair (paired) or slab (gemm),
// and in the gemm layout `col` may run on to a multiple of kSlab.
GQ_HD int64_t col_scale_offset(const MxGeometry& g, const GroupSpan& span, int64_t band, int64_t col) {
  if (g.layout == Layout::kPlain) return ((span.start >> 5) + span.index + band) * g.cols + col;
  if (g.layout == Layout::kPaired) {
    return (((span.start >> 6) + span.index + (band >> 1)) * g.cols + col) * 2 + (band & 1);
  }
  return span.slabs_before * kSlabBlocks * round_up(g.cols, kSlab) +
         swizzle(col, band, span.slabs() * kSlabBlocks);
}

// Where a value's code is: `index` counts values along line `line`.
struct CodePlace {
  int64_t line;
  int64_t index;
};

GQ_HD CodePlace code_place(const MxGeometry& g, Axes axis, const GroupSpan& span, int64_t row, int64_t col) {
  if (axis == Axes::kCol && g.layout == Layout::kGemm) return {col, span.padded_start() + row - span.start};
  return {row, col};
}

GQ_HD int64_t scale_offset(const MxGeometry& g, Axes axis, const GroupSpan& span, int64_t row, int64_t col) {
  return axis == Axes::kRow ? row_scale_offset(g, span, row, col / kBlock)
                            : col_scale_offset(g, span, (row - span.start) / kBlock, col);
}

// Output bytes that belong to no slab, and must be zeroed: `lines` runs of `bytes` each.
struct Gap {
  OutLines start;
  int64_t lines;
  int64_t bytes;
};

GQ_HD Gap gap_in(OutLines whole, int64_t first_line, int64_t end_line, int64_t first_byte, int64_t end_byte) {
  if (first_line >= end_line || first_byte >= end_byte) return {};
  return {{whole.line(first_line) + first_byte, whole.pitch}, end_line - first_line, end_byte - first_byte};
}

// The column scales between a group's last slab and the next group, or the end of the tensor.
GQ_HD Gap gap_after_group(const MxPlan& plan, const GroupSpan& span) {
  const MxGeometry& g = plan.geometry;
  if (!plan.col.wanted) return {};
  const int64_t next = col_scale_offset(g, span.next(span.end), 0, 0);
  const int64_t bands = g.layout == Layout::kPaired ? round_up(span.bands(), 2) : span.bands();
  const int64_t used = g.layout == Layout::kGemm ? next : col_scale_offset(g, span, bands, 0);
  return gap_in({plan.col.scales, 0}, 0, 1, used,
                span.index + 1 < g.groups.count ? next : plan.col.scale_bytes);
}

// Calls visit(gap) for all else that lies past the last group.
template <class Visit>
GQ_HD void for_each_final_gap(const MxPlan& plan, const GroupSpan& last, Visit visit) {
  const MxGeometry& g = plan.geometry;
  const int packed = values_per_byte(g.format);
  if (plan.row.wanted) {
    visit(gap_in(plan.row.data, last.end, g.rows, 0, g.cols / packed));
    const int64_t used = row_scale_offset(g, last.next(last.end), last.end, 0);
    visit(gap_in({plan.row.scales, 0}, 0, 1, used, plan.row.scale_bytes));
  }
  if (plan.col.wanted) {
    visit(g.layout == Layout::kGemm
              ? gap_in(plan.col.data, 0, g.cols, last.padded_end() / packed, g.padded_rows / packed)
              : gap_in(plan.col.data, last.end, g.rows, 0, g.cols / packed));
  }
  if (plan.row_weight_grad != nullptr) {
    const OutLines bytes{reinterpret_cast<uint8_t*>(plan.row_weight_grad), 0};
    visit(gap_in(bytes, 0, 1, last.end * int64_t{sizeof(float)}, g.rows * int64_t{sizeof(float)}));
  }
}

}  // namespace gatequant
