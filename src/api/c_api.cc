// The C interface: defaults, and exceptions turned into statuses.
#include "api/backends.h"
#include "api/status.h"
#include "cpu/float_mode.h"
#include "cpu/thread_pool.h"
#include "gatequant/gatequant.h"
#include "ops/error.h"
#include "ops/mx_call.h"
#include "ops/row_calls.h"
#include "ops/source.h"

namespace gatequant {
namespace {

constexpr gq_gate_gelu_options kGateGeluDefaults{false, 128, GQ_GELU_TANH};
constexpr gq_dual_axis_options kDualAxisDefaults{true, GQ_ROUND_RINT, 0, GQ_E5M2, 0};
constexpr gq_mx_options kMxDefaults{GQ_E4M3,       GQ_AXES_BOTH,    GQ_SCALE_RCEIL,
                                    GQ_ROUND_RINT, GQ_LAYOUT_PLAIN, nullptr};
constexpr gq_glu_quant_options kGluQuantDefaults{GQ_INT8, 0, nullptr};

thread_local ErrorText last_error{};

template <class Body>
gq_status guarded(Body body) noexcept {
  return status_of(last_error, [&] {
    // Planning does float arithmetic too.
    const cpu::IeeeFloatMode float_mode;
    body();
  });
}

template <class Options>
const Options& given_or(const Options* options, const Options& defaults) {
  return options != nullptr ? *options : defaults;
}

template <class Plan>
void execute(const Plan& plan, gq_device device, const gq_context* context) {
  const Execution execution{given_or(context, gq_context{}), device.index};
  require(execution.context.max_workers >= 0, "max_workers is ", execution.context.max_workers,
          ", but must not be negative");
  if (const Failure failure = backend_for(device).run(plan, execution)) fail(GQ_DEVICE_ERROR, failure);
}

template <class Call, class... Outputs>
void run(Call call, const gq_context* context, const Outputs*... outputs) {
  execute(call.plan(outputs...), call.device(), context);
}

}  // namespace
}  // namespace gatequant

using namespace gatequant;

const char* gq_last_error() { return last_error.data(); }
int32_t gq_default_workers() { return cpu::available_cores(); }
bool gq_built_with_cuda() { return built_with_cuda(); }

const char* gq_cpu_isa() {
  const char* name = nullptr;
  guarded([&] { name = chosen_isa().name; });
  return name;
}

gq_tensor gq_vector(const void* data, gq_dtype dtype, int64_t length) {
  return {const_cast<void*>(data), dtype, {GQ_CPU, 0}, 1, {length}, {1}};
}

gq_tensor gq_matrix(const void* data, gq_dtype dtype, int64_t rows, int64_t cols) {
  return {const_cast<void*>(data), dtype, {GQ_CPU, 0}, 2, {rows, cols}, {cols, 1}};
}

int64_t gq_tensor_bytes(const gq_tensor* tensor) { return tensor != nullptr ? extent_bytes(*tensor) : -1; }

gq_device gq_device_of(const void* address) { return device_of(address); }

gq_gate_gelu_options gq_gate_gelu_defaults() { return kGateGeluDefaults; }
gq_dual_axis_options gq_dual_axis_defaults() { return kDualAxisDefaults; }
gq_glu_options gq_glu_defaults() { return kGluDefaults; }
gq_mx_options gq_mx_defaults() { return kMxDefaults; }
gq_glu_quant_options gq_glu_quant_defaults() { return kGluQuantDefaults; }

gq_status gq_gate_gelu_quant_outputs(const gq_tensor* x, const gq_tensor* scale,
                                     const gq_gate_gelu_options* options, gq_tensor* out) {
  return guarded([&] { GateGeluCall(x, scale, given_or(options, kGateGeluDefaults)).describe(out); });
}

gq_status gq_gate_gelu_quant(const gq_tensor* x, const gq_tensor* scale, const gq_gate_gelu_options* options,
                             const gq_tensor* out, const gq_context* context) {
  return guarded([&] { run(GateGeluCall(x, scale, given_or(options, kGateGeluDefaults)), context, out); });
}

gq_status gq_swiglu_mx_quant_with_dual_axis_outputs(const gq_tensor* x, const gq_tensor* group_index,
                                                    const gq_dual_axis_options* options, gq_mx_outputs* out) {
  return guarded(
      [&] { MxCall::dual_axis(x, group_index, given_or(options, kDualAxisDefaults)).describe(out); });
}

gq_status gq_swiglu_mx_quant_with_dual_axis_check(const gq_tensor* x, const gq_tensor* group_index,
                                                  const gq_dual_axis_options* options,
                                                  const gq_mx_outputs* out) {
  return guarded(
      [&] { MxCall::dual_axis(x, group_index, given_or(options, kDualAxisDefaults)).check_outputs(out); });
}

gq_status gq_swiglu_mx_quant_with_dual_axis(const gq_tensor* x, const gq_tensor* group_index,
                                            const gq_dual_axis_options* options, const gq_mx_outputs* out,
                                            const gq_context* context) {
  return guarded(
      [&] { run(MxCall::dual_axis(x, group_index, given_or(options, kDualAxisDefaults)), context, out); });
}

gq_status gq_mx_quant_outputs(const gq_tensor* v, const gq_mx_options* mx, gq_mx_outputs* out) {
  return guarded([&] { MxCall::identity(v, given_or(mx, kMxDefaults)).describe(out); });
}

gq_status gq_mx_quant(const gq_tensor* v, const gq_mx_options* mx, const gq_mx_outputs* out,
                      const gq_context* context) {
  return guarded([&] { run(MxCall::identity(v, given_or(mx, kMxDefaults)), context, out); });
}

gq_status gq_glu_mx_quant_outputs(const gq_tensor* x, const gq_glu_options* glu, const gq_mx_options* mx,
                                  gq_mx_outputs* out) {
  return guarded(
      [&] { MxCall::glu(x, given_or(glu, kGluDefaults), given_or(mx, kMxDefaults)).describe(out); });
}

gq_status gq_glu_mx_quant(const gq_tensor* x, const gq_glu_options* glu, const gq_mx_options* mx,
                          const gq_mx_outputs* out, const gq_context* context) {
  return guarded(
      [&] { run(MxCall::glu(x, given_or(glu, kGluDefaults), given_or(mx, kMxDefaults)), context, out); });
}

gq_status gq_glu_backward_mx_quant_outputs(const gq_tensor* grad, const gq_tensor* x,
                                           const gq_glu_options* glu, const gq_mx_options* mx,
                                           gq_mx_outputs* out) {
  return guarded([&] {
    MxCall::glu_backward(grad, x, given_or(glu, kGluDefaults), given_or(mx, kMxDefaults)).describe(out);
  });
}

gq_status gq_glu_backward_mx_quant(const gq_tensor* grad, const gq_tensor* x, const gq_glu_options* glu,
                                   const gq_mx_options* mx, const gq_mx_outputs* out,
                                   const gq_context* context) {
  return guarded([&] {
    run(MxCall::glu_backward(grad, x, given_or(glu, kGluDefaults), given_or(mx, kMxDefaults)), context, out);
  });
}

gq_status gq_glu_quant_outputs(const gq_tensor* x, const gq_glu_options* glu,
                               const gq_glu_quant_options* options, gq_tensor* data, gq_tensor* scales) {
  return guarded([&] {
    GluQuantCall(x, given_or(glu, kGluDefaults), given_or(options, kGluQuantDefaults)).describe(data, scales);
  });
}

gq_status gq_glu_quant(const gq_tensor* x, const gq_glu_options* glu, const gq_glu_quant_options* options,
                       const gq_tensor* data, const gq_tensor* scales, const gq_context* context) {
  return guarded([&] {
    run(GluQuantCall(x, given_or(glu, kGluDefaults), given_or(options, kGluQuantDefaults)), context, data,
        scales);
  });
}

gq_status gq_mx_dequantize(const gq_tensor* data, const gq_tensor* scales, const gq_mx_options* mx,
                           const gq_tensor* out, const gq_context* context) {
  return guarded([&] {
    const DequantizePlan plan = plan_dequantize(data, scales, given_or(mx, kMxDefaults), out);
    execute(plan, out->device, context);
  });
}
