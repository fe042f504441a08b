// The one rule for output shapes. `Int` is int64_t, or a symbolic size with +, * and flooring /,
// so nothing here may branch on a size.
#pragma once

#include <array>
#include <optional>

#include "ops/plans.h"

namespace gatequant {

template <class Int>
struct OutputShape {
  gq_dtype dtype = 0;
  int rank = 0;  // 0 for an output that is not produced
  std::array<Int, GQ_MAX_RANK> dims{};
  bool column_major = false;
};

// In the order of gq_mx_outputs.
template <class Int>
struct MxShapes {
  OutputShape<Int> row_data, row_scales, col_data, col_scales, padded_ends, row_weight_grad;
};

// The rows of column-side blocks that any split of `rows` into groups fits in, `per` rows to a unit.
template <class Int>
Int units_for_any_split(Int rows, const std::optional<Int>& groups, int64_t per) {
  return groups ? rows / per + *groups : ceil_div(rows, per);
}

template <class Int>
OutputShape<Int> row_scales_shape(Layout layout, Int rows, Int cols, const std::optional<Int>& groups) {
  const Int blocks = ceil_div(cols, kBlock);
  if (layout == Layout::kPlain) return {GQ_E8M0, 2, {rows, blocks}};
  if (layout == Layout::kPaired) return {GQ_E8M0, 3, {rows, ceil_div(cols, 2 * int64_t{kBlock}), Int(2)}};
  const Int padded_rows = groups ? rows + *groups * kSlab : round_up(rows, kSlab);
  return {GQ_E8M0, 2, {padded_rows, round_up(blocks, kSlabBlocks)}};
}

template <class Int>
OutputShape<Int> col_scales_shape(Layout layout, Int rows, Int cols, const std::optional<Int>& groups) {
  const Int blocks = units_for_any_split(rows, groups, kBlock);
  if (layout == Layout::kPlain) return {GQ_E8M0, 2, {blocks, cols}};
  if (layout == Layout::kPaired) {
    return {GQ_E8M0, 3, {units_for_any_split(rows, groups, 2 * int64_t{kBlock}), cols, Int(2)}};
  }
  const Int padded_blocks = groups ? blocks + *groups * kSlabBlocks : round_up(blocks, kSlabBlocks);
  return {GQ_E8M0, 2, {round_up(cols, kSlab), padded_blocks}};
}

// `rows` and `cols` are those of the matrix that is quantized.
template <class Int>
MxShapes<Int> mx_shapes(Format format, Axes axes, Layout layout, Int rows, Int cols,
                        const std::optional<Int>& groups, bool row_weight_grad) {
  const auto dtype = static_cast<gq_dtype>(format);
  const int64_t packed = values_per_byte(format);
  const OutputShape<Int> row_major{dtype, 2, {rows, cols / packed}};
  MxShapes<Int> shapes;
  if (axes != Axes::kCol) {
    shapes.row_data = row_major;
    shapes.row_scales = row_scales_shape(layout, rows, cols, groups);
  }
  if (axes != Axes::kRow) {
    shapes.col_data = row_major;
    shapes.col_scales = col_scales_shape(layout, rows, cols, groups);
    if (layout == Layout::kGemm) {
      shapes.col_data = {
          dtype, 2, {units_for_any_split(rows, groups, kBlock) * (kBlock / packed), cols}, true};
      if (groups) shapes.padded_ends = {GQ_INT32, 1, {*groups}};
    }
  }
  if (row_weight_grad) shapes.row_weight_grad = {GQ_FLOAT32, 1, {rows}};
  return shapes;
}

// The width of what a stage makes from an input `width` wide.
template <class Int>
Int result_cols(Stage stage, Int width) {
  return stage == Stage::kGlu ? width / 2 : width;
}

template <class Int>
OutputShape<Int> gate_gelu_shape(Int rows, Int cols) {
  return {GQ_INT8, 2, {rows, cols}};
}

// Data, then scales.
template <class Int>
std::array<OutputShape<Int>, 2> glu_quant_shapes(RowFormat format, bool blocked, Int rows, Int cols) {
  return {{{static_cast<gq_dtype>(format), 2, {rows, cols}},
           {GQ_FLOAT32, 2, {rows, blocked ? ceil_div(cols, kWideBlock) : Int(1)}}}};
}

}  // namespace gatequant
