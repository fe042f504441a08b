// Checks the inputs and activation options that the operators share.
#pragma once

#include "ops/tensors.h"

namespace gatequant {

// The dtypes that values are read from and dequantized to.
inline constexpr std::initializer_list<gq_dtype> kValueDtypes = {GQ_FLOAT16, GQ_BFLOAT16, GQ_FLOAT32};

inline constexpr gq_glu_options kGluDefaults{GQ_SILU, GQ_GATE_LEFT, 1, INFINITY, 0, nullptr};

// Fails unless `value` is in [0, count).
void check_choice(const char* name, int64_t value, int64_t count, const char* choices);

Source identity_source(Arguments& arguments, const gq_tensor* v);
Source glu_source(Arguments& arguments, const gq_tensor* x, const gq_glu_options& options);
Source glu_backward_source(Arguments& arguments, const gq_tensor* grad, const gq_tensor* x,
                           const gq_glu_options& options);

// A float32 vector with one value for each row or column. Null stays null.
const float* optional_factors(Arguments& arguments, const char* name, const gq_tensor* factors,
                              int64_t length);

}  // namespace gatequant
