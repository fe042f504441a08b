// Scaled floats to INT8, FP8 and FP4 codes. numerics/formats.h defines the results; these get there faster.
#pragma once

#include "cuda/chunk.h"

namespace gatequant::cuda {

GQ_HD constexpr uint32_t power_of_two_bits(int exponent) {
  return static_cast<uint32_t>(exponent + 127) << 23;
}

// The values that a format has, as if it had no largest.
struct Grid {
  uint32_t smallest_normal;  // as bits
  float step;                // between the values in [1, 2)
};

GQ_HD Grid grid_of(FormatTraits format) {
  return {power_of_two_bits(format.min_exponent), bit_cast<float>(power_of_two_bits(-format.mantissa_bits))};
}

// The nearest value of the grid, ties to even, or with `down` the next one at or below.
GQ_DEVICE float snap(const Grid& grid, float value, bool down) {
  const auto binade =
      bit_cast<float>(greater(bit_cast<uint32_t>(value) & kInfinityBits, grid.smallest_normal));
  // A float near 1.5 * 2^23 steps has no bits left for a part of a step.
  const float magic = 0x1.8p23F * grid.step;
  const float nearest = fmaf(binade, -magic, fmaf(binade, magic, value));
  return copysignf(down && nearest > value ? fmaf(binade, -grid.step, nearest) : nearest, value);
}

GQ_DEVICE Words<2> encode_int8(const Floats& values) {
  const float* v = values.lane;
  return {{to_int8(v[0], v[1], v[2], v[3]), to_int8(v[4], v[5], v[6], v[7])}};
}

// For GPUs with no FP8 conversion.
template <Element kElement>
GQ_DEVICE uint32_t compute_fp8(float value) {
  constexpr FormatTraits kTraits = traits(kElement);
  constexpr uint32_t kLargest = decode_bits(kTraits, kTraits.largest_code);
  const float snapped = snap(grid_of(kTraits), fminf(fabsf(value), bit_cast<float>(kLargest)), false);
  // With the format's subnormals moved onto float32's, the float's bits are the code.
  const float moved = snapped * bit_cast<float>(power_of_two_bits(-126 - kTraits.min_exponent));
  return bit_cast<uint32_t>(moved) >> (23 - kTraits.mantissa_bits) | (bit_cast<uint32_t>(value) >> 24 & 0x80);
}

// Nearest-even and saturated. A NaN gives any code.
template <Element kElement>
GQ_DEVICE Words<2> encode_fp8(const Floats& values) {
  Words<2> codes;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float* v = values.lane + 4 * i;
    codes.word[i] = converts_to_fp8()
                        ? to_fp8(kElement == Element::kE4M3 ? __NV_E4M3 : __NV_E5M2, v[0], v[1], v[2], v[3])
                        : compute_fp8<kElement>(v[0]) | compute_fp8<kElement>(v[1]) << 8 |
                              compute_fp8<kElement>(v[2]) << 16 | compute_fp8<kElement>(v[3]) << 24;
  }
  return codes;
}

// An FP4 magnitude's code, before rounding, is a line in each binade, and the least of those lines
// everywhere. In float16, 1024 + code has no bits for a fraction, so one fused multiply-add for each line
// rounds two values.
struct Fp4Encoding {
  static constexpr int kLines = 3;
  static constexpr float kZeroCode = 1024;

  uint32_t slope[kLines];  // each a float16, twice
  uint32_t offset[kLines];
  uint32_t largest;
  // A tie has a low bit of 0. Setting it rounds ties away from zero, and moves nothing else across one.
  uint32_t tie_breaker;
  bool down;
  Grid grid;
};

inline Fp4Encoding fp4_encoding(Element element, Rounding rounding) {
  const FormatTraits t = traits(element);
  const auto twice = [](float value) { return uint32_t{narrow(Dtype::kFloat16, value)} * 0x10001; };
  Fp4Encoding encoding{};
  for (int line = 0; line < Fp4Encoding::kLines; ++line) {
    encoding.slope[line] = twice(std::ldexp(1.0F, t.mantissa_bits - t.min_exponent - line));
    encoding.offset[line] = twice(Fp4Encoding::kZeroCode + static_cast<float>(line << t.mantissa_bits));
  }
  encoding.largest = twice(Fp4Encoding::kZeroCode + static_cast<float>(t.largest_code));
  encoding.tie_breaker = rounding == Rounding::kAway ? 0x10001 : 0;
  encoding.down = rounding == Rounding::kFloor;
  encoding.grid = grid_of(t);
  return encoding;
}

// `values` are scaled values of kDtype, none of them NaN.
template <Dtype kDtype>
GQ_DEVICE Words<1> encode_fp4(const Fp4Encoding& encoding, Floats values) {
  // float16 holds a 16-bit dtype's values exactly, but for those far below the first tie.
  if (kDtype == Dtype::kFloat32 || encoding.down) {
#pragma unroll
    for (float& value : values.lane) {
      const uint32_t tie_breaker = kDtype == Dtype::kFloat32 ? encoding.tie_breaker & 1 : 0;
      value = snap(encoding.grid, bit_cast<float>(bit_cast<uint32_t>(value) | tie_breaker), encoding.down);
    }
  }
  const auto halves = [](uint32_t word) { return bit_cast<__half2>(word); };
  constexpr uint32_t kSigns = 0x80008000;
  constexpr uint32_t kZeroCodes = 0x64006400;
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kLanes / 2; ++i) {
    const auto pair = bit_cast<uint32_t>(__floats2half2_rn(values.lane[i], values.lane[i + kLanes / 2]));
    const __half2 size = halves((pair & ~kSigns) | encoding.tie_breaker);
    __half2 code = halves(encoding.largest);
#pragma unroll
    for (int line = 0; line < Fp4Encoding::kLines; ++line) {
      code = __hmin2(code, __hfma2(size, halves(encoding.slope[line]), halves(encoding.offset[line])));
    }
    codes += ((bit_cast<uint32_t>(code) - kZeroCodes) << 4 * i) + ((pair & kSigns) >> (12 - 4 * i));
  }
  return {{codes}};
}

}  // namespace gatequant::cuda
