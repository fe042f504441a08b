#include "ops/source.h"

#include <cmath>

#include "ops/error.h"

namespace gatequant {
namespace {

Source source_of(Stage stage, const gq_tensor& x) {
  Source source{};
  source.stage = stage;
  source.dtype = static_cast<Dtype>(x.dtype);
  source.rows = x.shape[0];
  source.cols = result_cols(stage, x.shape[1]);
  source.x = lines_of<const uint8_t>(x);
  return source;
}

Glu check_glu(const gq_glu_options& options) {
  check_choice("activation", options.activation, 3, "GQ_SILU, GQ_GELU_TANH or GQ_GELU");
  const auto activation = static_cast<Activation>(options.activation);
  require(options.alpha >= 0x1p-64F && options.alpha <= 0x1p64F, "alpha is ", options.alpha,
          ", but must be positive, from 2^-64 to 2^64");
  require(activation == Activation::kSilu || options.alpha == 1, "alpha is ", options.alpha,
          ", but must be 1 unless the activation is silu");
  require(options.limit >= 0, "limit is ", options.limit, ", but must not be negative or NaN");
  require(std::isfinite(options.up_bias), "up_bias is ", options.up_bias, ", but must be finite");
  // fabs: a limit of -0 would flip the sign of the clamped zeros.
  return make_glu(activation, options.alpha, std::fabs(options.limit), options.up_bias,
                  options.row_weight != nullptr);
}

Source gated_source(Arguments& arguments, Stage stage, const gq_tensor* x, const gq_glu_options& options) {
  Source source = source_of(stage, arguments.input("x", x, 2, kValueDtypes));
  require(x->shape[1] % 2 == 0, "x has shape ", ShapeOf{x},
          ", but its last dimension must be even: half gate and half up");
  check_choice("gate", options.gate, 3, "GQ_GATE_LEFT, GQ_GATE_RIGHT or GQ_GATE_INTERLEAVED");
  source.gate = static_cast<GateSide>(options.gate);
  source.glu = check_glu(options);
  source.row_weight = optional_factors(arguments, "row_weight", options.row_weight, source.rows);
  return source;
}

}  // namespace

void check_choice(const char* name, int64_t value, int64_t count, const char* choices) {
  require(value >= 0 && value < count, name, " is ", value, ", but must be ", choices);
}

Source identity_source(Arguments& arguments, const gq_tensor* v) {
  return source_of(Stage::kIdentity, arguments.input("v", v, 2, kValueDtypes));
}

Source glu_source(Arguments& arguments, const gq_tensor* x, const gq_glu_options& options) {
  return gated_source(arguments, Stage::kGlu, x, options);
}

Source glu_backward_source(Arguments& arguments, const gq_tensor* grad, const gq_tensor* x,
                           const gq_glu_options& options) {
  Source source = gated_source(arguments, Stage::kGluBackward, x, options);
  arguments.input("grad", grad, Shape{x->dtype, 2, {source.rows, source.pairs()}}, Pitch::kFree);
  source.grad = lines_of<const uint8_t>(*grad);
  return source;
}

const float* optional_factors(Arguments& arguments, const char* name, const gq_tensor* factors,
                              int64_t length) {
  if (factors == nullptr) return nullptr;
  arguments.input(name, factors, Shape{GQ_FLOAT32, 1, {length}}, Pitch::kDense);
  return static_cast<const float*>(factors->data);
}

}  // namespace gatequant
