// Small floating-point formats: rounding to them and reading them back, in integer arithmetic.
#pragma once

#include "numerics/choices.h"

namespace gatequant {

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
// The one NaN that the library writes: hardware differs in the sign and payload that it makes.
inline constexpr uint32_t kNanBits = 0x7FC00000;

// A code is a sign bit above a magnitude, and magnitudes are in the order of their values.
struct FormatTraits {
  int bits;
  int mantissa_bits;
  int min_exponent;        // of the smallest normal value
  uint32_t largest_code;   // the largest finite magnitude
  uint32_t infinity_code;  // 0 for none
  uint32_t nan_code;       // 0 for none

  GQ_HD constexpr uint32_t sign_bit() const { return 1U << (bits - 1); }
  GQ_HD constexpr int emax() const {
    return static_cast<int>(largest_code >> mantissa_bits) - 1 + min_exponent;
  }
};

GQ_HD constexpr FormatTraits traits(Element element) {
  switch (element) {
    case Element::kE5M2: return {8, 2, -14, 0x7B, 0x7C, 0x7F};
    case Element::kE4M3: return {8, 3, -6, 0x7E, 0, 0x7F};
    case Element::kE2M3: return {6, 3, 0, 31, 0, 0};
    case Element::kE3M2: return {6, 2, -2, 31, 0, 0};
    case Element::kE2M1: return {4, 1, 0, 7, 0, 0};
    case Element::kE1M2: return {4, 2, 0, 7, 0, 0};
    case Element::kInt8: return {8, 6, 6, 127, 0, 0};  // its magnitudes; the sign is two's complement
  }
  __builtin_unreachable();
}

GQ_HD constexpr FormatTraits traits(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat16: return {16, 10, -14, 0x7BFF, 0x7C00, 0x7E00};
    case Dtype::kBfloat16: return {16, 7, -126, 0x7F7F, 0x7F80, 0x7FC0};
    case Dtype::kFloat32: return {32, 23, -126, kInfinityBits - 1, kInfinityBits, kNanBits};
  }
  __builtin_unreachable();
}

// Codes are packed with no gaps, the first in the lowest bits. `count` must fill whole bytes.
GQ_HD constexpr int64_t packed_bytes(Element element, int64_t count) {
  return count * traits(element).bits >> 3;
}
// The fewest codes that do.
GQ_HD constexpr int codes_per_pack(Element element) {
  return 8 / lesser(traits(element).bits & -traits(element).bits, 8);
}
GQ_HD constexpr int byte_size(Dtype dtype) { return traits(dtype).bits / 8; }
GQ_HD uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & ~kSignBit; }

// The magnitude code of the finite float32 `bits` times 2^shift, as if the format had no largest value.
GQ_HD constexpr uint32_t round_magnitude(FormatTraits format, Rounding rounding, uint32_t bits, int shift) {
  uint32_t significand = bits & 0x7FFFFF;
  int exponent = static_cast<int>(bits >> 23 & 0xFF) - 127;
  if (exponent > -127) {
    significand |= 0x800000;
  } else {
    if (significand == 0) return 0;
    for (exponent = -126; significand < 0x800000; --exponent) significand <<= 1;
  }
  const int binade = exponent + shift - format.min_exponent;
  const int dropped = lesser(23 - format.mantissa_bits + greater(-binade, 0), 26);
  const uint32_t step = 1U << dropped;
  uint32_t carry = 0;
  switch (rounding) {
    case Rounding::kStochastic:  // snap() has done it
    case Rounding::kRint: carry = step / 2 - 1 + (significand >> dropped & 1); break;
    case Rounding::kFloor: carry = (bits & kSignBit) != 0 ? step - 1 : 0; break;
    case Rounding::kAway: carry = step / 2; break;
  }
  return (static_cast<uint32_t>(greater(binade, 0)) << format.mantissa_bits) +
         ((significand + carry) >> dropped);
}

GQ_HD constexpr uint32_t sign_code(FormatTraits format, uint32_t bits) {
  return (bits & kSignBit) != 0 ? format.sign_bit() : 0;
}

// The code of the finite `value` times 2^shift, saturated.
GQ_HD uint8_t encode(Element element, Rounding rounding, float value, int shift) {
  const FormatTraits t = traits(element);
  const auto bits = bit_cast<uint32_t>(value);
  return static_cast<uint8_t>(sign_code(t, bits) |
                              lesser(round_magnitude(t, rounding, bits, shift), t.largest_code));
}

// The 16-bit value nearest to `value`, which may overflow to infinity.
GQ_HD uint16_t narrow(Dtype dtype, float value) {
  const FormatTraits t = traits(dtype);
  const auto bits = bit_cast<uint32_t>(value);
  if (magnitude_bits(value) > kInfinityBits) return static_cast<uint16_t>(t.nan_code);
  return static_cast<uint16_t>(sign_code(t, bits) |
                               lesser(round_magnitude(t, Rounding::kRint, bits, 0), t.infinity_code));
}

// The float32 bits of a code's value.
GQ_HD constexpr uint32_t decode_bits(FormatTraits format, uint32_t code) {
  const uint32_t sign = (code & format.sign_bit()) != 0 ? kSignBit : 0;
  const uint32_t magnitude = code & (format.sign_bit() - 1);
  if (magnitude == 0) return sign;
  if (magnitude == format.infinity_code) return sign | kInfinityBits;
  if (magnitude > format.largest_code) return kNanBits;
  uint32_t bits = magnitude << (23 - format.mantissa_bits);
  int rebias = format.min_exponent + 126;
  for (; bits < 0x800000 && rebias > 0; --rebias) bits <<= 1;
  return sign | (bits + (static_cast<uint32_t>(rebias) << 23));
}

GQ_HD float decode(FormatTraits format, uint32_t code) { return bit_cast<float>(decode_bits(format, code)); }

GQ_HD float largest(FormatTraits format) { return decode(format, format.largest_code); }

// A format's values, for rounding in float32.
struct Grid {
  float smallest_normal;
  float step;  // between the values in [1, 2)
  float largest;
};

GQ_HD Grid grid_for(Element element) {
  const FormatTraits t = traits(element);
  return {bit_cast<float>((127 + t.min_exponent) << 23), bit_cast<float>((127 - t.mantissa_bits) << 23),
          largest(t)};
}

GQ_HD float round_to(Dtype dtype, float value) {
  return dtype == Dtype::kFloat32 ? value : decode(traits(dtype), narrow(dtype, value));
}

}  // namespace gatequant
