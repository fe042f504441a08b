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
  const bool floats = request.scheme.scale == ScaleKind::kFloat;
  const bool one_per_square = floats && request.scheme.square;
  const bool by_col = axis == Axis::kCol;
  switch (request.layout) {
    case Layout::kPlain: return {axis, false, ScaleOrder::kPlain, 1, one_per_square};
    case Layout::kPaired: return {axis, false, ScaleOrder::kPaired, 2};
    case Layout::kGemm:
      if (!floats) return {axis, by_col, ScaleOrder::kSwizzled, kSwizzleBlocks};
      // Hopper's products want [lines, blocks] scales column-major, but row-major where blocks are square.
      return {axis, by_col, ScaleOrder::kPlain, 1, one_per_square, by_col == one_per_square, true};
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
  const int64_t pack = codes_per_pack(scheme.element);
  if (!side.column_major) return {dtype, 2, {rows, cols / pack * packed_bytes(scheme.element, pack)}};
  const int64_t unit = group_padding(scheme).col_data;
  return {
      dtype, 2, {units_for_any_split(rows, groups, unit) * packed_bytes(scheme.element, unit), cols}, true};
}

// The rows and columns of float32 scales, in the matrix's own orientation.
template <class Int>
std::array<Int, 2> float_scale_counts(const Scheme& scheme, SideLayout side, Int rows, Int cols,
                                      const std::optional<Int>& groups) {
  if (scheme.block == kWholeRow) return {rows, Int(1)};
  const bool by_row = side.axis == Axis::kRow;
  const Int bands = units_for_any_split(rows, groups, scheme.block);
  const Int blocks = ceil_div(cols, scheme.block);
  if (!side.one_per_square) return {by_row ? rows : bands, by_row ? blocks : cols};
  if (!side.packs_groups) return {bands, blocks};
  constexpr int kAlignedFloats = 4;  // cuBLAS starts each line of squares on 16 bytes
  return {by_row ? bands : round_up(bands, kAlignedFloats),
          by_row ? round_up(blocks, kAlignedFloats) : blocks};
}

template <class Int>
OutputShape<Int> scales_shape(const Scheme& scheme, SideLayout side, Int rows, Int cols,
                              const std::optional<Int>& groups) {
  const gq_dtype dtype = scale_dtype(scheme.scale);
  if (dtype == 0) return {};
  if (scheme.scale == ScaleKind::kFloat) {
    const auto [down, across] = float_scale_counts(scheme, side, rows, cols, groups);
    // The gemm layout's scales are [lines, blocks], as the products take them.
    if (side.column_major) return {dtype, 2, {across, down}, !side.transposed_scales};
    return {dtype, 2, {down, across}, side.transposed_scales};
  }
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

// The sizes of a call's inputs.
template <class Int>
struct InputSizes {
  gq_dtype dtype;  // x's
  Int rows;
  Int width;
  std::optional<Int> groups;
  std::optional<Int> given_amaxes;
};

template <class Int>
Int amax_count(AmaxScope scope, const InputSizes<Int>& in) {
  switch (scope) {
    case AmaxScope::kTensor: return Int(1);
    case AmaxScope::kGroup: return in.groups.value_or(Int(1));
    case AmaxScope::kRow: return in.rows;
  }
  __builtin_unreachable();
}

template <class Int>
ByRole<OutputShape<Int>> output_shapes(const Request& request, const InputSizes<Int>& in) {
  using enum Role;
  const auto& [dtype, rows, width, groups, given_amaxes] = in;
  const Int cols = result_cols(request, width);
  ByRole<OutputShape<Int>> shapes;
  for (const Axis axis : {Axis::kRow, Axis::kCol}) {
    if (!wants(request.axes, axis)) continue;
    const SideLayout side = side_layout(request, axis);
    const SideRoles roles = roles_of(axis);
    if (request.as_values) {
      shapes[roles.data] = {dtype, 2, {rows, cols}};
    } else {
      shapes[roles.data] = data_shape(request.scheme, side, rows, cols, groups);
      shapes[roles.scales] = scales_shape(request.scheme, side, rows, cols, groups);
    }
    if (request.scheme.scale == ScaleKind::kTwoLevel) {
      shapes[roles.amax] = shapes[roles.global_scale] = {
          GQ_FLOAT32, 1, {given_amaxes ? *given_amaxes : amax_count(request.amax_scope, in)}};
    }
    if (side.column_major && groups) shapes[kPaddedEnds] = {GQ_INT32, 1, {*groups}};
  }
  if (request.source.kind == SourceKind::kGluBackward && request.row_weight != nullptr) {
    shapes[kRowWeightGrad] = {GQ_FLOAT32, 1, {rows}};
  }
  return shapes;
}

}  // namespace gatequant
