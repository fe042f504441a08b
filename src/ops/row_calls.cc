#include "ops/row_calls.h"

#include "ops/error.h"
#include "ops/source.h"

namespace gatequant {

GateGeluCall::GateGeluCall(const gq_tensor* x, const gq_tensor* scale, const gq_gate_gelu_options& options) {
  require(options.activation == GQ_GELU_TANH || options.activation == GQ_GELU, "activation is ",
          options.activation, ", but must be GQ_GELU_TANH or GQ_GELU");
  require(options.clamp_value >= 0, "clamp_value is ", options.clamp_value,
          ", but must not be negative or NaN");
  gq_glu_options geglu = kGluDefaults;
  geglu.activation = options.activation;
  plan_.source = glu_source(arguments_, x, geglu);
  require(scale != nullptr, "scale is null, but is required");
  plan_.scale = optional_factors(arguments_, "scale", scale, plan_.source.cols);
  plan_.clamp = options.constrain ? options.clamp_value : INFINITY;
}

void GateGeluCall::describe(gq_tensor* out) const {
  require(out != nullptr, "out is null, but is required");
  *out = arguments_.describe_output("out", shape());
}

GateGeluPlan GateGeluCall::plan(const gq_tensor* out) {
  arguments_.output("out", out, shape(), Pitch::kFree);
  arguments_.check_memory();
  plan_.out = lines_of<uint8_t>(*out);
  return plan_;
}

GluQuantCall::GluQuantCall(const gq_tensor* x, const gq_glu_options& glu,
                           const gq_glu_quant_options& options) {
  plan_.source = glu_source(arguments_, x, glu);
  require(options.fmt == GQ_INT8 || options.fmt == GQ_E4M3, "fmt is ", DtypeName{options.fmt},
          ", but must be int8 or e4m3");
  require(options.block == 0 || options.block == kWideBlock, "block is ", options.block,
          ", but must be 128, or none for whole rows");
  plan_.format = static_cast<RowFormat>(options.fmt);
  plan_.blocked = options.block != 0;
  plan_.smooth = optional_factors(arguments_, "smooth", options.smooth, plan_.source.cols);
}

void GluQuantCall::describe(gq_tensor* data, gq_tensor* scales) const {
  require(data != nullptr && scales != nullptr, "data or scales is null, but both are required");
  *data = arguments_.describe_output("data", shapes()[0]);
  *scales = arguments_.describe_output("scales", shapes()[1]);
}

GluQuantPlan GluQuantCall::plan(const gq_tensor* data, const gq_tensor* scales) {
  arguments_.output("data", data, shapes()[0], Pitch::kFree);
  arguments_.output("scales", scales, shapes()[1], Pitch::kDense);
  arguments_.check_memory();
  plan_.data = lines_of<uint8_t>(*data);
  plan_.scales = static_cast<float*>(scales->data);
  return plan_;
}

}  // namespace gatequant
