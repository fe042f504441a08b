#include "api/api_call.h"

#include <algorithm>
#include <cstring>
#include <ostream>
#include <random>
#include <stdexcept>

namespace gatequant::test {
namespace {

void check(gq_status status) {
  if (status != GQ_OK) throw std::runtime_error(gq_last_error());
}

// The bits of a float format's value.
uint32_t draw_value(int bits, int mantissa_bits, uint64_t random) {
  const uint32_t bias = (1U << (bits - mantissa_bits - 2)) - 1;
  const uint32_t sign = static_cast<uint32_t>(random >> 63) << (bits - 1);
  const uint32_t mantissa = static_cast<uint32_t>(random) & ((1U << mantissa_bits) - 1);
  const uint32_t choice = static_cast<uint32_t>(random >> 32) % 64;
  if (choice == 0) return sign;
  if (choice < 4) return sign | mantissa;
  return sign | (bias + 2 - choice % 15) << mantissa_bits | mantissa;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Op op) {
  constexpr std::array kNames = {"GateGelu", "DualAxis", "Mx",        "GluMx",     "GluBackward",
                                 "GluQuant", "Quant",    "FakeQuant", "Dequantize"};
  return out << kNames.at(static_cast<size_t>(op));
}

gq_gate_gelu_options ApiCall::gate_gelu_options() const {
  gq_gate_gelu_options options = gate_gelu;
  options.up = or_null(up);
  return options;
}

gq_dual_axis_options ApiCall::dual_axis_options() const {
  gq_dual_axis_options options = dual_axis;
  options.up = or_null(up);
  return options;
}

gq_glu_options ApiCall::glu_options() const {
  gq_glu_options options = glu;
  options.up = or_null(up);
  options.row_weight = or_null(row_weight);
  return options;
}

gq_mx_options ApiCall::mx_options() const {
  gq_mx_options options = mx;
  options.group_ends = or_null(ends);
  (op == Op::kDequantize ? options.global_scale : options.amax) = or_null(amax);
  options.seed = or_null(seed);
  return options;
}

gq_glu_quant_options ApiCall::glu_quant_options() const {
  gq_glu_quant_options options = glu_quant;
  options.smooth = or_null(factors);
  return options;
}

gq_status ApiCall::query() {
  const gq_gate_gelu_options geglu = gate_gelu_options();
  const gq_dual_axis_options dual = dual_axis_options();
  const gq_glu_options g = glu_options();
  const gq_mx_options m = mx_options();
  const gq_glu_quant_options q = glu_quant_options();
  const gq_tensor* in = or_null(x);
  switch (op) {
    case Op::kGateGelu: return gq_gate_gelu_quant_outputs(in, or_null(factors), &geglu, &out.row_data);
    case Op::kDualAxis: return gq_swiglu_mx_quant_with_dual_axis_outputs(in, m.group_ends, &dual, &out);
    case Op::kMx: return gq_mx_quant_outputs(in, &m, &out);
    case Op::kGluMx: return gq_glu_mx_quant_outputs(in, &g, &m, &out);
    case Op::kGluBackward: return gq_glu_backward_mx_quant_outputs(or_null(grad), in, &g, &m, &out);
    case Op::kGluQuant: return gq_glu_quant_outputs(in, &g, &q, &out.row_data, &out.row_scales);
    case Op::kFakeQuant: return gq_fake_quant_outputs(in, &m, &out);
    case Op::kQuant: return gq_quant_outputs(in, &q, &out.row_data, &out.row_scales);
    case Op::kDequantize: break;
  }
  gq_mx_outputs sides{};
  gq_mx_options made_with = m;
  made_with.global_scale = nullptr;
  const gq_status status = gq_mx_quant_outputs(in, &made_with, &sides);
  amax = mx.axes == GQ_AXES_COL ? sides.col_global_scale : sides.row_global_scale;
  out.row_data = mx.axes == GQ_AXES_COL ? sides.col_data : sides.row_data;
  out.row_scales = mx.axes == GQ_AXES_COL ? sides.col_scales : sides.row_scales;
  return status;
}

gq_status ApiCall::run(const gq_context* context) const {
  const gq_gate_gelu_options geglu = gate_gelu_options();
  const gq_dual_axis_options dual = dual_axis_options();
  const gq_glu_options g = glu_options();
  const gq_mx_options m = mx_options();
  const gq_glu_quant_options q = glu_quant_options();
  const gq_tensor* in = or_null(x);
  const gq_tensor* data = or_null(out.row_data);
  const gq_tensor* scales = or_null(out.row_scales);
  switch (op) {
    case Op::kGateGelu: return gq_gate_gelu_quant(in, or_null(factors), &geglu, data, context);
    case Op::kDualAxis: return gq_swiglu_mx_quant_with_dual_axis(in, m.group_ends, &dual, &out, context);
    case Op::kMx: return gq_mx_quant(in, &m, &out, context);
    case Op::kGluMx: return gq_glu_mx_quant(in, &g, &m, &out, context);
    case Op::kGluBackward: return gq_glu_backward_mx_quant(or_null(grad), in, &g, &m, &out, context);
    case Op::kGluQuant: return gq_glu_quant(in, &g, &q, data, scales, context);
    case Op::kFakeQuant: return gq_fake_quant(in, &m, &out, context);
    case Op::kQuant: return gq_quant(in, &q, data, scales, context);
    case Op::kDequantize: break;
  }
  return gq_mx_dequantize(data, scales, &m, in, context);
}

std::array<gq_tensor*, ApiCall::kTensors> ApiCall::tensors() {
  return {&x,
          &grad,
          &factors,
          &row_weight,
          &ends,
          &out.row_data,
          &out.row_scales,
          &out.col_data,
          &out.col_scales,
          &out.padded_ends,
          &out.row_weight_grad,
          &up,
          &amax,
          &seed,
          &out.row_amax,
          &out.row_global_scale,
          &out.col_amax,
          &out.col_global_scale};
}

bool ApiCall::writes(const gq_tensor* tensor) const {
  if (op == Op::kDequantize) return tensor == &x;
  return tensor != &x && tensor != &grad && tensor != &factors && tensor != &row_weight && tensor != &ends &&
         tensor != &up && tensor != &amax && tensor != &seed;
}

void describe_inputs(ApiCall& call, int64_t rows, int64_t cols, int64_t groups) {
  const Op op = call.op;
  const bool gated = op != Op::kMx && op != Op::kQuant && op != Op::kFakeQuant && op != Op::kDequantize;
  const bool by_row = op == Op::kGateGelu || op == Op::kGluQuant || op == Op::kQuant;
  const gq_dtype dtype = call.x.dtype != 0 ? call.x.dtype : GQ_BFLOAT16;
  call.x = gq_matrix(nullptr, dtype, rows, gated ? 2 * cols : cols);
  if (op == Op::kGluBackward) call.grad = gq_matrix(nullptr, dtype, rows, cols);
  if (by_row) call.factors = gq_vector(nullptr, GQ_FLOAT32, cols);
  if (!by_row && groups > 0) call.ends = gq_vector(nullptr, GQ_INT64, groups);
  if (gated && op != Op::kGateGelu && op != Op::kDualAxis) {
    call.row_weight = gq_vector(nullptr, GQ_FLOAT32, rows);
  }
  if (call.mx.rounding == GQ_ROUND_STOCHASTIC) call.seed = gq_vector(nullptr, GQ_INT64, 1);
  if (op == Op::kFakeQuant) call.mx.layout = GQ_LAYOUT_PLAIN;
  if (op == Op::kFakeQuant && call.mx.axes == GQ_AXES_BOTH) call.mx.axes = GQ_AXES_ROW;
  if (op == Op::kDequantize && call.mx.axes == GQ_AXES_BOTH) call.mx.axes = GQ_AXES_COL;
}

void split_into_pair(ApiCall& call) {
  call.x.shape[1] /= 2;
  call.up = call.x;
  const gq_tensor half_row = gq_vector(nullptr, call.x.dtype, call.x.shape[1]);
  if (call.x.data != nullptr) call.up.data = static_cast<uint8_t*>(call.x.data) + gq_tensor_bytes(&half_row);
}

void fill_randomly(std::span<uint8_t> bytes, gq_dtype dtype, uint64_t seed) {
  std::mt19937_64 random(seed);
  const bool half = dtype == GQ_FLOAT16 || dtype == GQ_BFLOAT16;
  const size_t step = half ? 2 : 4;
  for (size_t at = 0; at < bytes.size(); at += step) {
    uint64_t bits = random();
    if (half) bits = draw_value(16, dtype == GQ_FLOAT16 ? 10 : 7, bits);
    if (dtype == GQ_FLOAT32) bits = draw_value(32, 23, bits);
    std::memcpy(&bytes[at], &bits, std::min(step, bytes.size() - at));
  }
}

Sample::Sample(const ApiCall& settings, int64_t rows, int64_t cols, uint64_t data_seed) : ApiCall(settings) {
  describe_inputs(*this, rows, cols, 3);
  check(query());
  for (gq_tensor* tensor : tensors()) {
    allocate(*tensor);
    if (!writes(tensor)) fill_randomly(bytes_of(*tensor), tensor->dtype, data_seed++);
  }
  const std::array<int64_t, 3> split = {rows * 5 / 8, rows * 5 / 8, rows};
  if (ends.rank != 0) std::ranges::copy(split, static_cast<int64_t*>(ends.data));
}

void Sample::allocate(gq_tensor& tensor) {
  tensor.data = memory_.emplace_back(bytes_of(tensor).size(), kPoison).data();
}

void Sample::set_pitch(gq_tensor& matrix, int64_t pitch) {
  const gq_tensor old = matrix;
  const gq_tensor one = gq_vector(nullptr, matrix.dtype, 1);
  const int64_t size = gq_tensor_bytes(&one);
  matrix.strides[0] = pitch;
  allocate(matrix);
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    std::copy_n(&bytes_of(old)[row * old.strides[0] * size], matrix.shape[1] * size,
                &bytes_of(matrix)[row * pitch * size]);
  }
}

Snapshot Sample::result(const gq_context* context) {
  for (const gq_tensor* tensor : tensors()) {
    if (writes(tensor)) std::ranges::fill(bytes_of(*tensor), kPoison);
  }
  check(run(context));
  return memory_;
}

}  // namespace gatequant::test
