// The one rule for what a request's outputs are. `Int` is int64_t, or a symbolic size with +, * and flooring
// /, so nothing here may branch on a size.
#pragma once

#include <optional>

#include "ops/presets.h"
#include "plan/layout.h"

namespace gatequant {

template <class Int>
struct OutputShape {
  gq_dtype dtype = 0;
  int rank = 0;  // 0 for an output that is not produced
  std::array<Int, GQ_MAX_RANK> dims{};
  bool column_major = false;
};

constexpr bool wants(Axes axes, Axis axis) {
  switch (axes) {
    case Axes::kBoth: return true;
    case Axes::kRow: return axis == Axis::kRow;
    case Axes::kCol: return axis == Axis::kCol;
  }
  __builtin_unreachable();
}

constexpr SideLayout side_layout(const Request& request, Axis axis) {
  switch (request.layout) {
    case Layout::kPlain: return {axis, false, ScaleOrder::kPlain, 1};
    case Layout::kPaired: return {axis, false, ScaleOrder::kPaired, 2};
    case Layout::kGemm: return {axis, axis == Axis::kCol, ScaleOrder::kSwizzled, kSwizzleBlocks};
  }
  __builtin_unreachable();
}

// What the gemm layout pads each group's rows to a multiple of.
constexpr PaddedRows group_padding(const Scheme& scheme) {
  constexpr int kLeastDataRows = 32;  // the products take no less
  const int64_t data_rows = greater(scheme.block, kLeastDataRows);
  return {data_rows, greater<int64_t>(kSwizzleBlocks * scheme.block, data_rows), kSwizzleLines};
}

// The width of the matrix that is quantized, where x is `width` wide.
template <class Int>
Int result_cols(const Request& request, Int width) {
  switch (request.source.kind) {
    case SourceKind::kMatrix: return width;
    case SourceKind::kGlu: return request.up != nullptr ? width : width / 2;
    case SourceKind::kGluBackward: return request.up != nullptr ? width * 2 : width;
  }
  __builtin_unreachable();
}

// How many units of `per` rows it takes to hold any split of `rows` into groups, each starting a new unit.
template <class Int>
Int units_for_any_split(Int rows, const std::optional<Int>& groups, int64_t per) {
  return groups ? rows / per + *groups : ceil_div(rows, per);
}

template <class Int>
OutputShape<Int> data_shape(const Scheme& scheme, SideLayout side, Int rows, Int cols,
                            const std::optional<Int>& groups) {
  const auto dtype = static_cast<gq_dtype>(scheme.element);
  const int64_t packed = values_per_byte(scheme.element);
  if (!side.column_major) return {dtype, 2, {rows, cols / packed}};
  const int64_t unit = group_padding(scheme).col_data;
  return {dtype, 2, {units_for_any_split(rows, groups, unit) * (unit / packed), cols}, true};
}

template <class Int>
OutputShape<Int> scales_shape(const Scheme& scheme, SideLayout side, Int rows, Int cols,
                              const std::optional<Int>& groups) {
  const gq_dtype dtype = scale_dtype(scheme.scale);
  if (dtype == 0) return {};
  if (scheme.block == kWholeRow) return {dtype, 2, {rows, Int(1)}};
  const bool by_row = side.axis == Axis::kRow;
  const auto blocks_of = [&](int64_t length) {
    return by_row ? ceil_div(cols, length) : units_for_any_split(rows, groups, length);
  };
  const Int blocks = blocks_of(scheme.block * (side.scale_order == ScaleOrder::kPaired ? 2 : 1));
  const Int first = by_row ? rows : blocks;
  const Int second = by_row ? blocks : cols;
  switch (side.scale_order) {
    case ScaleOrder::kPlain: return {dtype, 2, {first, second}};
    case ScaleOrder::kPaired: return {dtype, 3, {first, second, Int(2)}};
    case ScaleOrder::kSwizzled: {
      // With groups, each may need a tile of its own.
      const auto padded = [&](Int count, int64_t tile) {
        return groups ? count + *groups * tile : round_up(count, tile);
      };
      if (by_row) return {dtype, 2, {padded(rows, kSwizzleLines), round_up(blocks, kSwizzleBlocks)}};
      return {dtype, 2, {round_up(cols, kSwizzleLines), padded(blocks, kSwizzleBlocks)}};
    }
  }
  __builtin_unreachable();
}

// x is [rows, width], and there are `groups` group ends, if any.
template <class Int>
ByRole<OutputShape<Int>> output_shapes(const Request& request, Int rows, Int width,
                                       const std::optional<Int>& groups) {
  using enum Role;
  const Int cols = result_cols(request, width);
  ByRole<OutputShape<Int>> shapes;
  for (const Axis axis : {Axis::kRow, Axis::kCol}) {
    if (!wants(request.axes, axis)) continue;
    const SideLayout side = side_layout(request, axis);
    shapes[axis == Axis::kRow ? kRowData : kColData] = data_shape(request.scheme, side, rows, cols, groups);
    shapes[axis == Axis::kRow ? kRowScales : kColScales] =
        scales_shape(request.scheme, side, rows, cols, groups);
    if (side.column_major && groups) shapes[kPaddedEnds] = {GQ_INT32, 1, {*groups}};
  }
  if (request.source.kind == SourceKind::kGluBackward && request.row_weight != nullptr) {
    shapes[kRowWeightGrad] = {GQ_FLOAT32, 1, {rows}};
  }
  return shapes;
}

}  // namespace gatequant
