// The value at one place of the matrix that a call quantizes.
#pragma once

#include "numerics/scalar.h"
#include "plan/plan.h"

namespace gatequant::reference {

inline float load(Dtype dtype, InLines matrix, int64_t row, int64_t col) {
  const uint8_t* at = matrix.line(row) + col * byte_size(dtype);
  if (dtype == Dtype::kFloat32) return *reinterpret_cast<const float*>(at);
  return decode(traits(dtype), *reinterpret_cast<const uint16_t*>(at));
}

// Of the gates or the ups.
inline float half_at(const Source& s, InLines half, int64_t row, int64_t pair) {
  return load(s.dtype, half, row, s.interleaved() ? 2 * pair : pair);
}

inline float forward_at(const Source& s, int64_t row, int64_t pair) {
  const float activated = with(s.glu.activation, [&](auto activation) {
    return scalar::glu_curve<activation(), true>(s.glu, half_at(s, s.gate, row, pair)).value();
  });
  const float up = half_at(s, s.up, row, pair);
  if (s.rounds_activation)
    return scalar::clamp(round_to(s.dtype, round_to(s.dtype, activated) * up), s.clamp);
  return round_to(s.dtype, scalar::glu_product<true>(s.glu, activated, up, s.weight(row)));
}

inline scalar::GluGradients gradients_at(const Source& s, int64_t row, int64_t pair) {
  return with(s.glu.activation, [&](auto activation) {
    return scalar::glu_backward<activation(), true>(s.glu, load(s.dtype, s.grad, row, pair),
                                                    half_at(s, s.gate, row, pair),
                                                    half_at(s, s.up, row, pair), s.weight(row));
  });
}

inline float backward_at(const Source& s, int64_t row, int64_t col) {
  const scalar::GluGradients gradients = gradients_at(s, row, s.interleaved() ? col / 2 : col % s.pairs);
  const bool is_gate = s.interleaved() ? col % 2 == 0 : (col < s.pairs) == (s.gate_side == GateSide::kLeft);
  return round_to(s.dtype, is_gate ? gradients.gate : gradients.up);
}

inline float value_at(const Source& s, int64_t row, int64_t col) {
  const float factor = s.col_factors != nullptr ? s.col_factors[col] : 1.0F;
  switch (s.kind) {
    case SourceKind::kMatrix: return load(s.dtype, s.gate, row, col) * factor;
    case SourceKind::kGlu: return forward_at(s, row, col) * factor;
    case SourceKind::kGluBackward: return backward_at(s, row, col) * factor;
  }
  __builtin_unreachable();
}

}  // namespace gatequant::reference
