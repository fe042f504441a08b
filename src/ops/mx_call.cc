#include "ops/mx_call.h"

#include <tuple>

#include "ops/error.h"
#include "ops/source.h"

namespace gatequant {
namespace {

constexpr std::array<const char*, 6> kOutputNames = {"row_data",   "row_scales",  "col_data",
                                                     "col_scales", "padded_ends", "row_weight_grad"};
constexpr MxCall::Names kIdentityNames{"v", "group_ends", kOutputNames};
constexpr MxCall::Names kGluNames{"x", "group_ends", kOutputNames};
constexpr MxCall::Names kDualAxisNames{"x", "group_index", {"y1", "mx_scale1", "y2", "mx_scale2", "", ""}};

struct OutputSlot {
  gq_tensor gq_mx_outputs::* tensor;
  Shape MxShapes<int64_t>::* shape;
  Pitch pitch;
};

constexpr std::array<OutputSlot, 6> kSlots = {{
    {&gq_mx_outputs::row_data, &MxShapes<int64_t>::row_data, Pitch::kFree},
    {&gq_mx_outputs::row_scales, &MxShapes<int64_t>::row_scales, Pitch::kDense},
    {&gq_mx_outputs::col_data, &MxShapes<int64_t>::col_data, Pitch::kFree},
    {&gq_mx_outputs::col_scales, &MxShapes<int64_t>::col_scales, Pitch::kDense},
    {&gq_mx_outputs::padded_ends, &MxShapes<int64_t>::padded_ends, Pitch::kDense},
    {&gq_mx_outputs::row_weight_grad, &MxShapes<int64_t>::row_weight_grad, Pitch::kDense},
}};

Format check_format(const char* name, int64_t format) {
  require(format == GQ_E5M2 || format == GQ_E4M3 || format == GQ_E2M1 || format == GQ_E1M2, name, " is ",
          format, ", but must be 35 (e5m2), 36 (e4m3), 40 (e2m1) or 41 (e1m2)");
  return static_cast<Format>(format);
}

Rounding check_rounding(const char* name, int32_t rounding, Format format) {
  check_choice(name, rounding, 3, "GQ_ROUND_RINT, GQ_ROUND_FLOOR or GQ_ROUND_AWAY");
  require(rounding == GQ_ROUND_RINT || values_per_byte(format) == 2, name, " is ",
          rounding == GQ_ROUND_FLOOR ? "floor" : "round", ", but ", DtypeName{static_cast<gq_dtype>(format)},
          " takes only rint");
  return static_cast<Rounding>(rounding);
}

Groups take_groups(Arguments& arguments, const char* name, const gq_tensor* ends, int64_t rows) {
  if (ends == nullptr) return {nullptr, 1, rows, false, true};
  arguments.input(name, ends, 1, {GQ_INT64, GQ_INT32});
  require(ends->shape[0] > 0, name, " is empty, but must hold at least one group's end row");
  return {ends->data, ends->shape[0], rows, ends->dtype == GQ_INT64, false};
}

// Reads the ends, so it comes after Arguments::check_memory().
void check_group_ends(const char* name, const Groups& groups, gq_device device) {
  if (device.type != GQ_CPU) return;
  for (int64_t g = 0; g < groups.count; ++g) {
    if (groups.is_valid(g)) continue;
    fail(GQ_BAD_VALUE, name, '[', g, "] is ", groups.end(g),
         ", but end rows must not be negative or decrease, and the last must be ",
         groups.cover_rows ? "" : "at most ", groups.rows, ", the number of rows");
  }
}

// Checks all the options that decide where things lie.
std::pair<MxGeometry, MxShapes<int64_t>> take_geometry(Arguments& arguments, const MxCall::Names& names,
                                                       const gq_mx_options& mx, int64_t rows, int64_t cols,
                                                       bool row_weight_grad) {
  const Format format = check_format("fmt", mx.fmt);
  check_choice("axes", mx.axes, 3, "GQ_AXES_BOTH, GQ_AXES_ROW or GQ_AXES_COL");
  check_choice("layout", mx.layout, 3, "GQ_LAYOUT_PLAIN, GQ_LAYOUT_PAIRED or GQ_LAYOUT_GEMM");
  require(cols % values_per_byte(format) == 0, names.matrix, " gives ", cols, " columns to quantize, but ",
          DtypeName{mx.fmt}, " packs two to a byte and needs an even number");
  const Groups groups = take_groups(arguments, names.groups, mx.group_ends, rows);
  const auto count = mx.group_ends != nullptr ? std::optional(groups.count) : std::nullopt;
  const auto layout = static_cast<Layout>(mx.layout);
  const auto shapes =
      mx_shapes(format, static_cast<Axes>(mx.axes), layout, rows, cols, count, row_weight_grad);
  const int64_t padded_rows = units_for_any_split(rows, count, kBlock) * kBlock;
  require(shapes.padded_ends.rank == 0 || padded_rows <= INT32_MAX, names.matrix, " pads to ", padded_rows,
          " rows, but the gemm layout's group ends are int32");
  return {{format, layout, rows, cols, padded_rows, groups}, shapes};
}

template <class Byte>
MxSide<Byte> side_of(const Shape& data_shape, const gq_tensor& data, const gq_tensor& scales) {
  if (data_shape.rank == 0) return {};
  return {true, lines_of<Byte>(data, data_shape.column_major), static_cast<Byte*>(scales.data),
          extent_bytes(scales)};
}

}  // namespace

void MxCall::take_options(const Names& names, const gq_mx_options& mx, bool row_weight_grad) {
  const Source& source = plan_.source;
  names_ = &names;
  std::tie(plan_.geometry, shapes_) =
      take_geometry(arguments_, names, mx, source.rows, source.cols, row_weight_grad);
  check_choice("scale_rule", mx.scale_rule, 4,
               "GQ_SCALE_RCEIL, GQ_SCALE_FLOOR, GQ_SCALE_CEIL or GQ_SCALE_EVEN");
  plan_.rule = static_cast<ScaleRule>(mx.scale_rule);
  plan_.rounding = check_rounding("rounding", mx.rounding, plan_.geometry.format);
}

MxCall MxCall::dual_axis(const gq_tensor* x, const gq_tensor* group_index,
                         const gq_dual_axis_options& options) {
  check_kind("x", x, 2, {GQ_FLOAT16, GQ_BFLOAT16});
  const Format format = check_format("dst_type", options.dst_type);
  const auto fmt = static_cast<gq_dtype>(format);
  check_rounding("round_mode", options.round_mode, format);
  check_choice("scale_alg", options.scale_alg, 2, "0 or 1");
  require(options.scale_alg == 0 || values_per_byte(format) == 1, "scale_alg is 1, but ", DtypeName{fmt},
          " takes only 0");
  require(options.max_dtype_value == 0, "max_dtype_value is ", options.max_dtype_value,
          ", but is reserved and must be 0");

  gq_glu_options swiglu = kGluDefaults;
  swiglu.gate = options.activate_left ? GQ_GATE_LEFT : GQ_GATE_RIGHT;
  const int32_t rule = options.scale_alg == 0 ? GQ_SCALE_FLOOR : GQ_SCALE_RCEIL;
  MxCall call;
  call.plan_.source = glu_source(call.arguments_, x, swiglu);
  call.take_options(kDualAxisNames,
                    {fmt, GQ_AXES_BOTH, rule, options.round_mode, GQ_LAYOUT_PAIRED, group_index});
  call.plan_.geometry.groups.cover_rows = true;
  return call;
}

MxCall MxCall::identity(const gq_tensor* v, const gq_mx_options& mx) {
  MxCall call;
  call.plan_.source = identity_source(call.arguments_, v);
  call.take_options(kIdentityNames, mx);
  return call;
}

MxCall MxCall::glu(const gq_tensor* x, const gq_glu_options& glu, const gq_mx_options& mx) {
  MxCall call;
  call.plan_.source = glu_source(call.arguments_, x, glu);
  call.take_options(kGluNames, mx);
  return call;
}

MxCall MxCall::glu_backward(const gq_tensor* grad, const gq_tensor* x, const gq_glu_options& glu,
                            const gq_mx_options& mx) {
  MxCall call;
  call.plan_.source = glu_backward_source(call.arguments_, grad, x, glu);
  call.take_options(kGluNames, mx, glu.row_weight != nullptr);
  return call;
}

void MxCall::describe(gq_mx_outputs* out) const {
  require(out != nullptr, "out is null, but is required");
  gq_mx_outputs described;
  for (size_t i = 0; i < kSlots.size(); ++i) {
    described.*kSlots[i].tensor = arguments_.describe_output(names_->outputs[i], shapes_.*kSlots[i].shape);
  }
  *out = described;
}

void MxCall::check_outputs(const gq_mx_outputs* out) {
  require(out != nullptr, "out is null, but is required");
  for (size_t i = 0; i < kSlots.size(); ++i) {
    const OutputSlot& slot = kSlots[i];
    arguments_.output(names_->outputs[i], &(out->*slot.tensor), shapes_.*slot.shape, slot.pitch);
  }
  arguments_.check_memory();
}

MxPlan MxCall::plan(const gq_mx_outputs* out) {
  check_outputs(out);
  check_group_ends(names_->groups, plan_.geometry.groups, device());
  plan_.row = side_of<uint8_t>(shapes_.row_data, out->row_data, out->row_scales);
  plan_.col = side_of<uint8_t>(shapes_.col_data, out->col_data, out->col_scales);
  if (shapes_.padded_ends.rank > 0) plan_.padded_ends = static_cast<int32_t*>(out->padded_ends.data);
  if (shapes_.row_weight_grad.rank > 0)
    plan_.row_weight_grad = static_cast<float*>(out->row_weight_grad.data);
  return plan_;
}

DequantizePlan plan_dequantize(const gq_tensor* data, const gq_tensor* scales, const gq_mx_options& mx,
                               const gq_tensor* out) {
  check_kind("out", out, 2, kValueDtypes);
  require(mx.axes == GQ_AXES_ROW || mx.axes == GQ_AXES_COL, "axes is ", mx.axes,
          ", but must name one side: GQ_AXES_ROW or GQ_AXES_COL");
  const int64_t rows = out->shape[0];
  const int64_t cols = out->shape[1];
  Arguments arguments;
  arguments.output("out", out, {out->dtype, 2, {rows, cols}}, Pitch::kFree);
  const auto [geometry, shapes] = take_geometry(arguments, {"out", "group_ends", {}}, mx, rows, cols, false);
  const bool by_row = mx.axes == GQ_AXES_ROW;
  const Shape& data_shape = by_row ? shapes.row_data : shapes.col_data;
  arguments.input("data", data, data_shape, Pitch::kFree);
  arguments.input("scales", scales, by_row ? shapes.row_scales : shapes.col_scales, Pitch::kDense);
  arguments.check_memory();
  check_group_ends("group_ends", geometry.groups, arguments.device());
  return {geometry, static_cast<Axes>(mx.axes), side_of<const uint8_t>(data_shape, *data, *scales),
          static_cast<Dtype>(out->dtype), lines_of<uint8_t>(*out)};
}

}  // namespace gatequant
