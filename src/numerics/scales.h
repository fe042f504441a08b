// How a block's largest magnitude becomes its scale, and how values are stored under that scale.
#pragma once

#include <cfloat>
#include <cmath>

#include "numerics/formats.h"

namespace gatequant {

enum class ScaleKind : uint8_t {
  kPowerOfTwo,  // an E8M0 byte
  kFloat,       // amax / largest, as float32
  kTwoLevel,    // an E4M3 byte, under a float32 global scale
  kGiven,       // the source's column factors are the scales: nothing is measured or stored
};

inline constexpr int kMxBlock = 32;
inline constexpr int kTwoLevelBlock = 16;
inline constexpr int kFloatBlock = 128;
inline constexpr int kWholeRow = 0;
inline constexpr int kHadamardRows = 16;
// A quarter of bfloat16's largest value, since the transform can multiply by 4.
inline constexpr float kMostHadamardInput = 0x1.fep125F;

// What a block is: the values that share a scale, and how they and it are rounded.
struct Scheme {
  Element element;
  ScaleKind scale;
  int block;  // its length: a power of two, or kWholeRow
  ScaleRule rule = ScaleRule::kRceil;
  Rounding rounding = Rounding::kRint;
  bool square = false;           // as tall as it is wide
  bool rounds_scale_up = false;  // a float32 scale, to a power of two
};

// Of a stored scale, or 0 for none.
GQ_HD constexpr gq_dtype scale_dtype(ScaleKind kind) {
  switch (kind) {
    case ScaleKind::kPowerOfTwo: return GQ_E8M0;
    case ScaleKind::kFloat: return GQ_FLOAT32;
    case ScaleKind::kTwoLevel: return GQ_E4M3;
    case ScaleKind::kGiven: return 0;
  }
  __builtin_unreachable();
}

// Unless a block is a whole row.
GQ_HD constexpr int block_length(ScaleKind kind) {
  return kind == ScaleKind::kTwoLevel ? kTwoLevelBlock : kind == ScaleKind::kFloat ? kFloatBlock : kMxBlock;
}

GQ_HD constexpr int scale_size(ScaleKind kind) { return scale_dtype(kind) == GQ_FLOAT32 ? 4 : 1; }

// ---- Powers of two ----

inline constexpr int kScaleBias = 127;
inline constexpr int kNanScale = 255;

// The rules differ only in the mantissa from which amax counts as the next power of two. Adding this
// to amax's float32 bits carries into the exponent from there on.
GQ_HD constexpr uint32_t scale_carry(Element element, ScaleRule rule) {
  const FormatTraits t = traits(element);
  switch (rule) {
    case ScaleRule::kSearch:  // starts from there
    case ScaleRule::kRceil: return 0x7FFFFF - (t.largest_code << (23 - t.mantissa_bits) & 0x7FFFFF);
    case ScaleRule::kFloor: return 0;
    case ScaleRule::kCeil: return 0x7FFFFF;
    case ScaleRule::kEven: return 0x400000U >> t.mantissa_bits;
  }
  __builtin_unreachable();
}

// `amax` is the largest of the block's magnitude_bits(), so a NaN wins.
GQ_HD constexpr uint8_t scale_byte(uint32_t amax, uint32_t carry, int emax) {
  // Gives [2^-127, 2^-126) a mantissa like a normal binade's. All below it has byte 0.
  const uint32_t spread = lesser(amax, greater(2 * amax, 0x800000U) - 0x800000);
  const int finite = lesser(greater(static_cast<int>((spread + carry) >> 23) - emax, 0), 254);
  return static_cast<uint8_t>(greater(finite, amax >= kInfinityBits ? kNanScale : 0));
}

GQ_HD constexpr uint32_t scale_bits(uint32_t byte) {
  return byte == kNanScale ? kNanBits : greater(byte << 23, 0x400000U);
}

GQ_HD uint8_t encode_mx(Element element, Rounding rounding, float value, uint8_t scale) {
  if (scale == kNanScale) return static_cast<uint8_t>(traits(element).nan_code);
  return encode(element, rounding, value, kScaleBias - scale);
}

GQ_HD float one_nan(float value) {
  return magnitude_bits(value) > kInfinityBits ? bit_cast<float>(kNanBits) : value;
}

// A finite element saturates at the dtype's largest value: rounding up must not make an infinity of it.
GQ_HD float dequantized(float element, float scale, Dtype dtype) {
  const float value = element * scale;
  const float bound = largest(traits(dtype));
  return fabsf(value) > bound && magnitude_bits(element) < kInfinityBits ? copysignf(bound, value)
                                                                         : one_nan(value);
}

// ---- NVFP4's global scale ----

GQ_HD constexpr Grid e4m3_grid() { return {0x1p-6F, 0x1p-3F, 448}; }

struct GlobalScale {
  float encode = 1;
  float decode = 1;  // the one that is stored
};

GQ_HD GlobalScale global_scale_for(const Scheme& scheme, float amax) {
  if (amax < 0 || magnitude_bits(amax) >= kInfinityBits)
    return {bit_cast<float>(kNanBits), bit_cast<float>(kNanBits)};
  // The largest element times the largest block scale. The search leaves room for the scales above it.
  const float reach = scheme.rule == ScaleRule::kSearch ? 6 * 256 : 6 * 448;
  const float encode = amax == 0 ? 1 : lesser(reach / amax, FLT_MAX);
  return {encode, 1 / encode};
}

GQ_HD constexpr int search_candidates(ScaleKind kind) { return kind == ScaleKind::kTwoLevel ? 12 : 2; }

// ---- Float32 scales ----

// A scale of 0 belongs to values that are, or round to, zeros.
GQ_HD float divisor(float scale) { return scale == 0 ? 1.0F : scale; }

// Whether a product with 1 / divisor, corrected once, encodes as the quotient does. In this range only
// quotients that encode as zeros can underflow, and they keep their signs.
inline constexpr float kLeastSafeDivisor = 0x1p-60F;
inline constexpr float kMostSafeDivisor = 0x1p120F;
GQ_HD bool has_safe_reciprocal(float divisor) {
  return divisor >= kLeastSafeDivisor && divisor <= kMostSafeDivisor;
}

GQ_HD int8_t encode_int8(float value) {
  if (magnitude_bits(value) > kInfinityBits) return 0;
  return static_cast<int8_t>(rintf(lesser(greater(value, -128.0F), 127.0F)));
}

// Of a value that is already scaled. It is NaN under a NaN scale.
GQ_HD uint8_t encode_scaled(Element element, Rounding rounding, float scaled) {
  if (element == Element::kInt8) return static_cast<uint8_t>(encode_int8(scaled));
  if (magnitude_bits(scaled) > kInfinityBits) return static_cast<uint8_t>(traits(element).nan_code);
  return encode(element, rounding, scaled, 0);
}

}  // namespace gatequant
