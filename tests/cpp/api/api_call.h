// Any call of the C interface as plain data, so that one test can serve every operator.
#pragma once

#include <array>
#include <iosfwd>
#include <span>
#include <vector>

#include "gatequant/gatequant.h"

namespace gatequant::test {

enum class Op : uint8_t {
  kGateGelu,
  kDualAxis,
  kMx,
  kGluMx,
  kGluBackward,
  kGluQuant,
  kQuant,
  kFakeQuant,
  kDequantize
};

inline constexpr std::array kOps = {Op::kGateGelu, Op::kDualAxis,    Op::kMx,
                                    Op::kGluMx,    Op::kGluBackward, Op::kGluQuant,
                                    Op::kQuant,    Op::kFakeQuant,   Op::kDequantize};

std::ostream& operator<<(std::ostream& out, Op op);

// A tensor of rank 0 is passed as null.
struct ApiCall {
  Op op = Op::kGluMx;
  gq_tensor x{};  // dequantize's output
  gq_tensor grad{};
  gq_tensor factors{};  // scale or smooth
  gq_tensor row_weight{};
  gq_tensor ends{};
  gq_tensor up{};
  gq_tensor amax{};  // dequantize's global_scale
  gq_tensor seed{};
  gq_mx_outputs out{};  // calls with one or two quantized tensors use the row side

  // Without their tensors: see the functions below.
  gq_gate_gelu_options gate_gelu = gq_gate_gelu_defaults();
  gq_dual_axis_options dual_axis = gq_dual_axis_defaults();
  gq_glu_options glu = gq_glu_defaults();
  gq_mx_options mx = gq_mx_defaults();
  gq_glu_quant_options glu_quant = gq_glu_quant_defaults();

  gq_gate_gelu_options gate_gelu_options() const;
  gq_dual_axis_options dual_axis_options() const;
  gq_glu_options glu_options() const;
  gq_mx_options mx_options() const;
  gq_glu_quant_options glu_quant_options() const;

  // Describes `out`.
  gq_status query();
  gq_status run(const gq_context* context = nullptr) const;

  static constexpr size_t kTensors = 18;
  std::array<gq_tensor*, kTensors> tensors();
  bool writes(const gq_tensor* tensor) const;
};

inline const gq_tensor* or_null(const gq_tensor& tensor) { return tensor.rank != 0 ? &tensor : nullptr; }

inline std::span<uint8_t> bytes_of(const gq_tensor& tensor) {
  return {static_cast<uint8_t*>(tensor.data), static_cast<size_t>(gq_tensor_bytes(&tensor))};
}

// Gives `call` every input that it can take, without memory. `cols` is N, and x keeps its dtype if it has
// one.
void describe_inputs(ApiCall& call, int64_t rows, int64_t cols, int64_t groups);

// Gives x's right half to `up`, in the same memory if it has any.
void split_into_pair(ApiCall& call);

// Values from 2^-12 to 8 of either sign, among them zeros and subnormals. Other dtypes get any bytes.
void fill_randomly(std::span<uint8_t> bytes, gq_dtype dtype, uint64_t seed);

inline constexpr uint8_t kPoison = 0xA5;
using Snapshot = std::vector<std::vector<uint8_t>>;

// Each operator with its defaults, but fake_quant in NVFP4, so that one call has a measuring pass.
inline ApiCall varied(Op op) {
  ApiCall call{op};
  if (op == Op::kFakeQuant) call.mx.fmt = GQ_NVFP4;
  return call;
}

// A valid call, with three groups, that owns its memory. Its outputs start out poisoned.
class Sample : public ApiCall {
 public:
  Sample(const ApiCall& settings, int64_t rows, int64_t cols, uint64_t data_seed = 0);
  explicit Sample(Op which, int64_t rows = 70, int64_t cols = 96, uint64_t data_seed = 0)
      : Sample(ApiCall{which}, rows, cols, data_seed) {}
  Sample(const Sample&) = delete;
  Sample& operator=(const Sample&) = delete;

  // Moves a tensor to new memory in which its rows lie `pitch` elements apart, with poison between.
  void set_pitch(gq_tensor& matrix, int64_t pitch);

  // A copy of all the memory, whatever a test has done to the views.
  Snapshot memory() const { return memory_; }
  // Poisons the outputs, runs, and returns all the memory. Throws if the call fails.
  Snapshot result(const gq_context* context = nullptr);

 private:
  void allocate(gq_tensor& tensor);

  Snapshot memory_;
};

}  // namespace gatequant::test
