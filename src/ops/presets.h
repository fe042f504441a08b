// Each public call is a preset: it checks its options, and says which source, scheme and sides they mean.
//
// Presets look inside no tensor, so shapes can be worked out from stand-ins. Null options mean the defaults.
#pragma once

#include <algorithm>

#include "plan/plan.h"

namespace gatequant {

// What an output is for, in the order of gq_mx_outputs. Calls with one side use the row side's.
#define GQ_ROLES(X)                                           \
  X(row_data, 0, kRowData, "row_data")                        \
  X(row_scales, 1, kRowScales, "row_scales")                  \
  X(col_data, 2, kColData, "col_data")                        \
  X(col_scales, 3, kColScales, "col_scales")                  \
  X(padded_ends, 4, kPaddedEnds, "padded_ends")               \
  X(row_weight_grad, 5, kRowWeightGrad, "row_weight_grad")    \
  X(row_amax, 6, kRowAmax, "row_amax")                        \
  X(row_global_scale, 7, kRowGlobalScale, "row_global_scale") \
  X(col_amax, 8, kColAmax, "col_amax")                        \
  X(col_global_scale, 9, kColGlobalScale, "col_global_scale")
GQ_DEFINE_CHOICES(Role, GQ_ROLES)

struct SideRoles {
  Role data, scales, amax, global_scale;
};

constexpr SideRoles roles_of(Axis axis) {
  using enum Role;
  return axis == Axis::kRow ? SideRoles{kRowData, kRowScales, kRowAmax, kRowGlobalScale}
                            : SideRoles{kColData, kColScales, kColAmax, kColGlobalScale};
}

template <class T>
struct ByRole {
  std::array<T, kChoices<Role>.size()> all{};

  constexpr T& operator[](Role role) { return all[static_cast<size_t>(role)]; }
  constexpr const T& operator[](Role role) const { return all[static_cast<size_t>(role)]; }
};

// What a call's user knows its tensors as.
struct Names {
  const char* x;
  const char* group_ends = "group_ends";
  const char* col_factors = "smooth";
  const char* unused_rows_hint = "; allow_unused_rows lets it stop short";
  ByRole<const char*> outputs{};  // where they differ from the role's word

  const char* output(Role role) const { return outputs[role] != nullptr ? outputs[role] : word_for(role); }
};

// A call whose options are checked, and whose tensors are not yet.
struct Request {
  const Names* names;
  Source source{};  // all but what comes from tensors
  Scheme scheme{};
  Axes axes = Axes::kRow;
  Layout layout = Layout::kPlain;
  bool takes_float32 = true;
  bool allow_unused_rows = false;
  bool hadamard = false;
  bool as_values = false;
  AmaxScope amax_scope = AmaxScope::kTensor;
  RandomBits random{};
  // All but x may be null.
  const gq_tensor* x = nullptr;
  const gq_tensor* up = nullptr;
  const gq_tensor* grad = nullptr;
  const gq_tensor* row_weight = nullptr;
  const gq_tensor* col_factors = nullptr;
  const gq_tensor* group_ends = nullptr;
  const gq_tensor* amax = nullptr;
  const gq_tensor* global_scale = nullptr;
  const gq_tensor* seed = nullptr;
};

// The elements that glu_quant and quant take.
inline constexpr std::array kRowElements = {Element::kInt8, Element::kE4M3};

constexpr Scheme scheme_of(Format format) {
#define GQ_CASE_LABEL(c_name, number, cpp_name, word) case Format::cpp_name:
  switch (format) {
    GQ_MX_ELEMENTS(GQ_CASE_LABEL) return {static_cast<Element>(format), ScaleKind::kPowerOfTwo, kMxBlock};
    case Format::kNvfp4: return {Element::kE2M1, ScaleKind::kTwoLevel, kTwoLevelBlock};
    case Format::kFp8Block: return {Element::kE4M3, ScaleKind::kFloat, kFloatBlock};
  }
  __builtin_unreachable();
}

static_assert(
    std::ranges::all_of(kChoices<Format>,
                        [](const Choice<Format>& format) {
                          const Scheme scheme = scheme_of(format.value);
                          return scheme.block == block_length(scheme.scale) &&
                                 scheme.element != Element::kInt8;
                        }),
    "the back ends' loops know one block length for each kind of scale, and INT8 only in quant's schemes");

namespace presets {

Request gate_gelu_quant(const gq_tensor* x, const gq_tensor* scale, const gq_gate_gelu_options* options);
Request swiglu_mx_quant_with_dual_axis(const gq_tensor* x, const gq_tensor* group_index,
                                       const gq_dual_axis_options* options);
Request mx_quant(const gq_tensor* v, const gq_mx_options* mx);
Request glu_mx_quant(const gq_tensor* x, const gq_glu_options* glu, const gq_mx_options* mx);
Request glu_backward_mx_quant(const gq_tensor* grad, const gq_tensor* x, const gq_glu_options* glu,
                              const gq_mx_options* mx);
Request glu_quant(const gq_tensor* x, const gq_glu_options* glu, const gq_glu_quant_options* options);
Request quant(const gq_tensor* v, const gq_glu_quant_options* options);
Request fake_quant(const gq_tensor* v, const gq_mx_options* mx);
// The call that would have made the side from `out`.
Request mx_dequantize(const gq_tensor* out, const gq_mx_options* given);

}  // namespace presets
}  // namespace gatequant
