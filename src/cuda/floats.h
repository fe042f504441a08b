// The activation recipes on eight floats at a time, which keeps eight chains of arithmetic in flight.
#pragma once

#include "cuda/hardware.h"
#include "numerics/scalar.h"

namespace gatequant::cuda {

inline constexpr int kLanes = 8;

struct alignas(16) Floats {
  float lane[kLanes];
};

template <class Operation, class... Operands>
GQ_DEVICE Floats each(Operation operation, const Operands&... operands) {
  Floats result;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) result.lane[i] = operation(operands.lane[i]...);
  return result;
}

// IEEE 754's a / b by Markstein's theorem, given the correctly rounded 1 / b, as long as nothing
// underflows or overflows. The residual is negated so that a zero keeps its sign.
GQ_DEVICE float divide_by_reciprocal(float a, float b, float inverse) {
  const float estimate = a * inverse;
  return fmaf(-inverse, fmaf(b, estimate, -a), estimate);
}

GQ_DEVICE Floats operator+(const Floats& a, const Floats& b) {
  return each([](float x, float y) { return x + y; }, a, b);
}

GQ_DEVICE Floats operator-(const Floats& a, const Floats& b) {
  return each([](float x, float y) { return x - y; }, a, b);
}

GQ_DEVICE Floats operator*(const Floats& a, const Floats& b) {
  return each([](float x, float y) { return x * y; }, a, b);
}

// IEEE 754's quotient for b >= 1, as all the recipes' denominators are. The compiler's division branches
// once for each lane; this one branches once for all.
GQ_DEVICE Floats operator/(const Floats& a, const Floats& b) {
  Floats quotient = each([](float x, float y) { return divide_by_reciprocal(x, y, reciprocal(y)); }, a, b);
  // Whatever can go wrong leaves a NaN or a tiny quotient.
  bool sure = true;
#pragma unroll
  for (const float lane : quotient.lane) sure &= fabsf(lane) >= 0x1p-100F;
  if (sure) return quotient;
  return each([](float x, float y) { return x == 0 || y == INFINITY ? x * 0.0F : x / y; }, a, b);
}

GQ_DEVICE Floats splat(float value) {
  return each([value] { return value; });
}

GQ_DEVICE Floats fused(const Floats& a, const Floats& b, const Floats& c) {
  return each([](float x, float y, float z) { return scalar::fused(x, y, z); }, a, b, c);
}

GQ_DEVICE Floats magnitude(const Floats& a) {
  return each([](float x) { return scalar::magnitude(x); }, a);
}

GQ_DEVICE Floats clamp_magnitude(const Floats& a, const Floats& bound) {
  return each([](float x, float y) { return clamp_magnitude(x, y); }, a, bound);
}

GQ_DEVICE Floats if_less(const Floats& a, const Floats& b, const Floats& yes, const Floats& no) {
  return each([](float x, float y, float p, float q) { return scalar::if_less(x, y, p, q); }, a, b, yes, no);
}

GQ_DEVICE Floats least(const Floats& a, const Floats& b) { return if_less(a, b, a, b); }
GQ_DEVICE Floats most(const Floats& a, const Floats& b) { return if_less(b, a, a, b); }

GQ_DEVICE Floats bits_to_exponent(const Floats& a) {
  return each([](float x) { return scalar::bits_to_exponent(x); }, a);
}

using Float = Floats;
#define GQ_RECIPE GQ_DEVICE
#include "numerics/recipes.inc"
#undef GQ_RECIPE

}  // namespace gatequant::cuda
