// Each function reads its arguments in the order of its parameters in the table at the end.
#include "common/operators.h"

#include <cmath>

#include "ops/tensors.h"

namespace gatequant::bindings {
namespace {

using enum Kind;
using Parameters = std::vector<Parameter>;

Parameters operator+(Parameters first, const Parameters& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Parameters glu_parameters() {
  return {{kText, "activation", "'silu'"}, {kText, "gate", "'left'"}, {kReal, "alpha", "1.0"},
          {kReal, "limit", "None"},        {kReal, "up_bias", "0.0"}, {kArray, "row_weight", "None"}};
}

gq_glu_options next_glu(Call& call) {
  return {.activation = call.next_word(kActivations),
          .gate = call.next_word(kGates),
          .alpha = static_cast<float>(call.next<double>()),
          .limit = static_cast<float>(call.next_or<double>(INFINITY)),
          .up_bias = static_cast<float>(call.next<double>()),
          .row_weight = call.next_tensor(Form::kFlat)};
}

Parameters mx_parameters() {
  return {{kText, "fmt", "'e4m3'"},      {kText, "axes", "'both'"},    {kText, "scale_rule", "'rceil'"},
          {kText, "rounding", "'rint'"}, {kText, "layout", "'plain'"}, {kArray, "group_ends", "None"}};
}

gq_mx_options next_mx(Call& call) {
  return {.fmt = call.next_word(kMxFormats),
          .axes = call.next_word(kAxes),
          .scale_rule = call.next_word(kScaleRules),
          .rounding = call.next_word(kRoundings),
          .layout = call.next_word(kLayouts),
          .group_ends = call.next_tensor(Form::kDense)};
}

// Asks for the outputs' shapes, provides their memory, and runs.
template <class Query, class Run, class... Inputs>
void run_mx(Call& call, Query query, Run run, Inputs... inputs) {
  gq_mx_outputs out;
  call.check(query(inputs..., &out));
  const gq_context* context = call.provide({&out.row_data, &out.row_scales, &out.col_data, &out.col_scales,
                                            &out.padded_ends, &out.row_weight_grad});
  call.check(run(inputs..., &out, context));
}

void gate_gelu_quant(Call& call) {
  const gq_tensor* x = call.next_tensor(Form::kFoldedRows);
  const gq_tensor* scale = call.next_tensor(Form::kDense);
  const gq_gate_gelu_options options{.constrain = call.next<bool>(),
                                     .clamp_value = static_cast<float>(call.next<double>()),
                                     .activation = call.next_word(kApproximations)};
  gq_tensor out;
  call.check(gq_gate_gelu_quant_outputs(x, scale, &options, &out));
  call.check(gq_gate_gelu_quant(x, scale, &options, &out, call.provide({&out})));
}

void swiglu_mx_quant_with_dual_axis(Call& call) {
  const gq_tensor* x = call.next_tensor(Form::kRows);
  const gq_tensor* group_index = call.next_tensor(Form::kDense);
  const gq_dual_axis_options options{.activate_left = call.next<bool>(),
                                     .round_mode = call.next_word(kRoundings),
                                     .scale_alg = call.next<int64_t>(),
                                     .dst_type = call.next<int64_t>(),
                                     .max_dtype_value = call.next<double>()};
  run_mx(call, gq_swiglu_mx_quant_with_dual_axis_outputs, gq_swiglu_mx_quant_with_dual_axis, x, group_index,
         &options);
}

void mx_quant(Call& call) {
  const gq_tensor* v = call.next_tensor(Form::kFoldedRows);
  const gq_mx_options mx = next_mx(call);
  run_mx(call, gq_mx_quant_outputs, gq_mx_quant, v, &mx);
}

void glu_mx_quant(Call& call) {
  const gq_tensor* x = call.next_tensor(Form::kFoldedRows);
  const gq_glu_options glu = next_glu(call);
  const gq_mx_options mx = next_mx(call);
  run_mx(call, gq_glu_mx_quant_outputs, gq_glu_mx_quant, x, &glu, &mx);
}

void glu_backward_mx_quant(Call& call) {
  const gq_tensor* grad = call.next_tensor(Form::kFoldedRows);
  const gq_tensor* x = call.next_tensor(Form::kFoldedRows);
  const gq_glu_options glu = next_glu(call);
  const gq_mx_options mx = next_mx(call);
  run_mx(call, gq_glu_backward_mx_quant_outputs, gq_glu_backward_mx_quant, grad, x, &glu, &mx);
}

void glu_quant(Call& call) {
  const gq_tensor* x = call.next_tensor(Form::kFoldedRows);
  const gq_glu_options glu = next_glu(call);
  const gq_glu_quant_options options{.fmt = call.next_word(kRowFormats),
                                     .block = call.next_or<int64_t>(0),
                                     .smooth = call.next_tensor(Form::kDense)};
  gq_tensor data;
  gq_tensor scales;
  call.check(gq_glu_quant_outputs(x, &glu, &options, &data, &scales));
  call.check(gq_glu_quant(x, &glu, &options, &data, &scales, call.provide({&data, &scales})));
}

void mx_dequantize(Call& call) {
  const auto codes = call.next<Array>();
  const gq_tensor* scales = call.next_tensor(Form::kDense, GQ_E8M0);
  const std::array<int64_t, GQ_MAX_RANK> dims{call.next<int64_t>(), call.next<int64_t>()};
  gq_mx_options mx = gq_mx_defaults();
  mx.fmt = call.next_word(kMxFormats);
  mx.axes = call.next_word(kSides);
  mx.layout = call.next_word(kLayouts);
  mx.group_ends = call.next_tensor(Form::kDense);
  const gq_dtype dtype = call.next_word(kValueTypes, GQ_BAD_DTYPE);

  const bool by_columns = mx.axes == GQ_AXES_COL && mx.layout == GQ_LAYOUT_GEMM;
  const gq_tensor* data = call.input(codes, by_columns ? Form::kColumns : Form::kRows, mx.fmt);
  const gq_tensor wanted = describe({dtype, 2, dims}, data->device);
  require(gq_tensor_bytes(&wanted) >= 0, "shape is ", ShapeOf{&wanted}, ", but must be a matrix's");
  gq_tensor out = wanted;
  const gq_context* context = call.provide({&out});
  // The C call takes the size and dtype from `out`, and padded data could pass for another size.
  if (out.dtype > 0 && out.dtype != dtype) {
    fail(GQ_BAD_DTYPE, "out has dtype ", DtypeName{out.dtype}, ", but dtype is ", DtypeName{dtype});
  }
  require(out.rank != 2 || (out.shape[0] == dims[0] && out.shape[1] == dims[1]), "out has shape ",
          ShapeOf{&out}, ", but must have shape ", ShapeOf{&wanted});
  call.check(gq_mx_dequantize(data, scales, &mx, &out, context));
}

}  // namespace

const std::array<Operator, kOperatorCount>& operators() {
  static const std::array<Operator, kOperatorCount> table{{
      {"gate_gelu_quant",
       {{kArray, "x"},
        {kArray, "scale"},
        {kFlag, "constrain", "False"},
        {kReal, "clamp_value", "128.0"},
        {kText, "approximate", "'tanh'"}},
       "Tensor",
       gate_gelu_quant},
      {"swiglu_mx_quant_with_dual_axis",
       {{kArray, "x"},
        {kArray, "group_index", "None"},
        {kFlag, "activate_left", "True"},
        {kText, "round_mode", "'rint'"},
        {kInteger, "scale_alg", "0"},
        {kInteger, "dst_type", "35"},
        {kReal, "max_dtype_value", "0.0"}},
       "(Tensor y1, Tensor mx_scale1, Tensor y2, Tensor mx_scale2)",
       swiglu_mx_quant_with_dual_axis},
      {"mx_quant", Parameters{{kArray, "v"}} + mx_parameters(), "Tensor[]", mx_quant},
      {"glu_mx_quant", Parameters{{kArray, "x"}} + glu_parameters() + mx_parameters(), "Tensor[]",
       glu_mx_quant},
      {"glu_backward_mx_quant",
       Parameters{{kArray, "grad"}, {kArray, "x"}} + glu_parameters() + mx_parameters(), "Tensor[]",
       glu_backward_mx_quant},
      {"glu_quant",
       Parameters{{kArray, "x"}} + glu_parameters() +
           Parameters{{kText, "fmt", "'int8'"}, {kInteger, "block", "None"}, {kArray, "smooth", "None"}},
       "(Tensor data, Tensor scales)", glu_quant},
      {"mx_dequantize",
       {{kArray, "data"},
        {kArray, "scales"},
        {kSize, "rows"},
        {kSize, "cols"},
        {kText, "fmt", "'e4m3'"},
        {kText, "axis", "'row'"},
        {kText, "layout", "'plain'"},
        {kArray, "group_ends", "None"},
        {kText, "dtype", "'float32'"}},
       "Tensor",
       mx_dequantize},
  }};
  return table;
}

}  // namespace gatequant::bindings
