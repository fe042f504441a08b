// Checks the MX calls and plans them.
#pragma once

#include "ops/tensors.h"

namespace gatequant {

// A call whose inputs and options are checked. It keeps pointers to the tensor views it was given.
class MxCall {
 public:
  static MxCall dual_axis(const gq_tensor* x, const gq_tensor* group_index,
                          const gq_dual_axis_options& options);
  static MxCall identity(const gq_tensor* v, const gq_mx_options& mx);
  static MxCall glu(const gq_tensor* x, const gq_glu_options& glu, const gq_mx_options& mx);
  static MxCall glu_backward(const gq_tensor* grad, const gq_tensor* x, const gq_glu_options& glu,
                             const gq_mx_options& mx);

  void describe(gq_mx_outputs* out) const;
  // Reads no tensor's memory. plan() begins with it.
  void check_outputs(const gq_mx_outputs* out);
  MxPlan plan(const gq_mx_outputs* out);
  gq_device device() const { return arguments_.device(); }

  // What the caller calls each argument.
  struct Names {
    const char* matrix;
    const char* groups;
    std::array<const char*, 6> outputs;
  };

 private:
  MxCall() = default;
  void take_options(const Names& names, const gq_mx_options& mx, bool row_weight_grad = false);

  Arguments arguments_;
  const Names* names_ = nullptr;
  MxPlan plan_{};
  MxShapes<int64_t> shapes_;
};

DequantizePlan plan_dequantize(const gq_tensor* data, const gq_tensor* scales, const gq_mx_options& mx,
                               const gq_tensor* out);

}  // namespace gatequant
