// The value at one place of the matrix that a call quantizes.
#pragma once

#include "numerics/scalar.h"
#include "ops/plans.h"

namespace gatequant::reference {

inline float load(Dtype dtype, InLines matrix, int64_t row, int64_t col) {
  const uint8_t* at = matrix.line(row) + col * byte_size(dtype);
  if (dtype == Dtype::kFloat32) return *reinterpret_cast<const float*>(at);
  return decode(traits(dtype), *reinterpret_cast<const uint16_t*>(at));
}

inline float gate_at(const Source& s, int64_t row, int64_t pair) {
  return load(s.dtype, s.x, row, s.gate_col(pair));
}

inline float up_at(const Source& s, int64_t row, int64_t pair) {
  return load(s.dtype, s.x, row, s.up_col(pair));
}

inline float forward_at(const Source& s, int64_t row, int64_t pair) {
  return with_activation(s.glu.activation, [&](auto activation) {
    return scalar::glu_forward<activation(), true>(s.glu, gate_at(s, row, pair), up_at(s, row, pair),
                                                   s.weight(row));
  });
}

inline scalar::GluGradients gradients_at(const Source& s, int64_t row, int64_t pair) {
  return with_activation(s.glu.activation, [&](auto activation) {
    return scalar::glu_backward<activation(), true>(
        s.glu, load(s.dtype, s.grad, row, pair), gate_at(s, row, pair), up_at(s, row, pair), s.weight(row));
  });
}

inline float value_at(const Source& s, int64_t row, int64_t col) {
  if (s.stage == Stage::kIdentity) return load(s.dtype, s.x, row, col);
  if (s.stage == Stage::kGlu) return round_to(s.dtype, forward_at(s, row, col));
  const int64_t pair = s.gate == GateSide::kInterleaved ? col / 2 : col % s.pairs();
  const scalar::GluGradients gradients = gradients_at(s, row, pair);
  return round_to(s.dtype, col == s.gate_col(pair) ? gradients.gate : gradients.up);
}

}  // namespace gatequant::reference
