// The plan behind a call, for tests that choose the back end themselves.
#pragma once

#include "api/api_call.h"
#include "ops/call.h"
#include "plan/backend.h"

namespace gatequant::test {

inline Request request_of(const ApiCall& c) {
  const gq_gate_gelu_options geglu = c.gate_gelu_options();
  const gq_dual_axis_options dual = c.dual_axis_options();
  const gq_glu_options glu = c.glu_options();
  const gq_mx_options mx = c.mx_options();
  const gq_glu_quant_options rows = c.glu_quant_options();
  switch (c.op) {
    case Op::kGateGelu: return presets::gate_gelu_quant(&c.x, &c.factors, &geglu);
    case Op::kDualAxis: return presets::swiglu_mx_quant_with_dual_axis(&c.x, mx.group_ends, &dual);
    case Op::kMx: return presets::mx_quant(&c.x, &mx);
    case Op::kGluMx: return presets::glu_mx_quant(&c.x, &glu, &mx);
    case Op::kGluBackward: return presets::glu_backward_mx_quant(&c.grad, &c.x, &glu, &mx);
    case Op::kGluQuant: return presets::glu_quant(&c.x, &glu, &rows);
    case Op::kQuant: return presets::quant(&c.x, &rows);
    case Op::kFakeQuant: return presets::fake_quant(&c.x, &mx);
    case Op::kDequantize: break;
  }
  return presets::mx_dequantize(&c.x, &mx);
}

inline Plan plan_of(const ApiCall& c) {
#define GQ_ADDRESS(field, number, role, word) &c.out.field,
  return Call(request_of(c)).plan({{GQ_ROLES(GQ_ADDRESS)}});
}

inline void run_on(const Backend& backend, const ApiCall& c, const gq_context& context = {}) {
  if (c.op == Op::kDequantize) {
    backend.run(Call::plan_dequantize(request_of(c), &c.out.row_data, &c.out.row_scales), {context, 0});
  } else {
    backend.run(plan_of(c), {context, 0});
  }
}

}  // namespace gatequant::test
