// Checks and plans the calls that work row by row: gate_gelu_quant and glu_quant.
#pragma once

#include "ops/tensors.h"

namespace gatequant {

class GateGeluCall {
 public:
  GateGeluCall(const gq_tensor* x, const gq_tensor* scale, const gq_gate_gelu_options& options);

  void describe(gq_tensor* out) const;
  GateGeluPlan plan(const gq_tensor* out);
  gq_device device() const { return arguments_.device(); }

 private:
  Shape shape() const { return gate_gelu_shape(plan_.source.rows, plan_.source.cols); }

  Arguments arguments_;
  GateGeluPlan plan_{};
};

class GluQuantCall {
 public:
  GluQuantCall(const gq_tensor* x, const gq_glu_options& glu, const gq_glu_quant_options& options);

  void describe(gq_tensor* data, gq_tensor* scales) const;
  GluQuantPlan plan(const gq_tensor* data, const gq_tensor* scales);
  gq_device device() const { return arguments_.device(); }

 private:
  std::array<Shape, 2> shapes() const {
    return glu_quant_shapes(plan_.format, plan_.blocked, plan_.source.rows, plan_.source.cols);
  }

  Arguments arguments_;
  GluQuantPlan plan_{};
};

}  // namespace gatequant
