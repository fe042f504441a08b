// Checks a request's tensors, and plans it.
#pragma once

#include "ops/tensors.h"

namespace gatequant {

// Keeps pointers to the tensor views that it is given.
class Call {
 public:
  // Checks the inputs, but reads no tensor's memory.
  explicit Call(const Request& request) : Call(request, false) {}

  gq_device device() const { return arguments_.device(); }
  // A dense tensor with no data yet, or one of rank 0 if the call does not produce it.
  gq_tensor describe(Role role) const;
  // Reads no tensor's memory. Outputs that are not produced are ignored.
  void check_outputs(const ByRole<const gq_tensor*>& outputs);
  // Begins with check_outputs(), so call only one of them.
  const Plan& plan(const ByRole<const gq_tensor*>& outputs);

  // `request` is presets::mx_dequantize().
  static DequantizePlan plan_dequantize(const Request& request, const gq_tensor* data,
                                        const gq_tensor* scales);

 private:
  Call(const Request& request, bool writes_x);
  void take_source(const Request& request, const gq_tensor& x);
  void take_groups(const Request& request);
  const float* take_factors(const char* name, const gq_tensor* factors, int64_t length);
  const float* take_amaxes(const char* name, const gq_tensor* amaxes);
  void take_seed(const gq_tensor& seed);
  void place(Side& side, const gq_tensor* data, const gq_tensor* scales) const;
  void check_group_ends() const;

  const Names& names_;
  Arguments arguments_;
  Plan plan_{};
  const int64_t* seed_on_cpu_ = nullptr;
  ByRole<Shape> shapes_;
};

}  // namespace gatequant
