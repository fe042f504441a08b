// The plan behind a call, for tests that choose the back end themselves.
#pragma once

#include "api/api_call.h"
#include "ops/backend.h"
#include "ops/mx_call.h"
#include "ops/row_calls.h"

namespace gatequant::test {

inline MxPlan mx_plan(const ApiCall& c) {
  const gq_glu_options glu = c.glu_options();
  const gq_mx_options mx = c.mx_options();
  if (c.op == Op::kDualAxis) return MxCall::dual_axis(&c.x, mx.group_ends, c.dual_axis).plan(&c.out);
  if (c.op == Op::kMx) return MxCall::identity(&c.x, mx).plan(&c.out);
  if (c.op == Op::kGluMx) return MxCall::glu(&c.x, glu, mx).plan(&c.out);
  return MxCall::glu_backward(&c.grad, &c.x, glu, mx).plan(&c.out);
}

inline void run_on(const Backend& backend, const ApiCall& c, const gq_context& context = {}) {
  const Execution on{context, 0};
  const gq_tensor* data = &c.out.row_data;
  const gq_tensor* scales = &c.out.row_scales;
  if (c.op == Op::kGateGelu) {
    backend.run(GateGeluCall(&c.x, &c.factors, c.gate_gelu).plan(data), on);
  } else if (c.op == Op::kGluQuant) {
    backend.run(GluQuantCall(&c.x, c.glu_options(), c.glu_quant_options()).plan(data, scales), on);
  } else if (c.op == Op::kDequantize) {
    backend.run(plan_dequantize(data, scales, c.mx_options(), &c.x), on);
  } else {
    backend.run(mx_plan(c), on);
  }
}

}  // namespace gatequant::test
