// How a block's largest magnitude becomes its scale, and how values are stored under that scale.
#pragma once

#include <cmath>

#include "numerics/formats.h"

namespace gatequant {

// ---- MX blocks, with power-of-two scales ----

enum class ScaleRule : uint8_t {
  kRceil = GQ_SCALE_RCEIL,
  kFloor = GQ_SCALE_FLOOR,
  kCeil = GQ_SCALE_CEIL,
  kEven = GQ_SCALE_EVEN,
};

inline constexpr int kBlock = 32;
inline constexpr int kScaleBias = 127;
inline constexpr int kNanScale = 255;

// The rules differ only in the mantissa from which amax counts as the next power of two. Adding this
// to amax's float32 bits carries into the exponent from there on.
GQ_HD constexpr uint32_t scale_carry(Format format, ScaleRule rule) {
  const FormatTraits t = traits(format);
  if (rule == ScaleRule::kFloor) return 0;
  if (rule == ScaleRule::kCeil) return 0x7FFFFF;
  if (rule == ScaleRule::kEven) return 0x400000U >> t.mantissa_bits;
  return 0x7FFFFF - (t.largest_code << (23 - t.mantissa_bits) & 0x7FFFFF);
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

GQ_HD uint8_t encode_mx(Format format, Rounding rounding, float value, uint8_t scale) {
  if (scale == kNanScale) return static_cast<uint8_t>(traits(format).nan_code);
  return encode(format, rounding, value, kScaleBias - scale);
}

GQ_HD float one_nan(float value) {
  return magnitude_bits(value) > kInfinityBits ? bit_cast<float>(kNanBits) : value;
}

GQ_HD float decode_mx(Format format, uint8_t code, uint8_t scale) {
  return one_nan(decode(traits(format), code) * bit_cast<float>(scale_bits(scale)));
}

// ---- Rows or 128-column blocks, with float32 scales ----

enum class RowFormat : uint8_t { kInt8 = GQ_INT8, kE4M3 = GQ_E4M3 };

inline constexpr int kWideBlock = 128;

GQ_HD constexpr float largest(RowFormat format) { return format == RowFormat::kInt8 ? 127.0F : 448.0F; }

GQ_HD float float_scale(RowFormat format, uint32_t amax) {
  return amax >= kInfinityBits ? bit_cast<float>(kNanBits) : bit_cast<float>(amax) / largest(format);
}

// A scale of 0 belongs to values that are, or round to, zeros.
GQ_HD float divisor(float scale) { return scale == 0 ? 1.0F : scale; }

// Whether a product with 1 / divisor, corrected once, encodes as the quotient does. In this range only
// quotients that encode as zeros can underflow, and they keep their signs.
GQ_HD bool has_safe_reciprocal(float divisor) { return divisor >= 0x1p-60F && divisor <= 0x1p120F; }

GQ_HD int8_t encode_int8(float value) {
  if (magnitude_bits(value) > kInfinityBits) return 0;
  return static_cast<int8_t>(rintf(lesser(greater(value, -128.0F), 127.0F)));
}

GQ_HD uint8_t encode_scaled(RowFormat format, float value, float scale) {
  const float scaled = value / divisor(scale);
  if (format == RowFormat::kInt8) return static_cast<uint8_t>(encode_int8(scaled));
  if (magnitude_bits(scaled) > kInfinityBits) return static_cast<uint8_t>(traits(Format::kE4M3).nan_code);
  return encode(Format::kE4M3, Rounding::kRint, scaled, 0);
}

}  // namespace gatequant
