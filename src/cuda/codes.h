// Scaled floats to codes. numerics/formats.h defines the results; these get there faster.
#pragma once

#include "cuda/chunk.h"

namespace gatequant::cuda {

GQ_DEVICE Words<2> encode_int8(const Floats& values) {
  const float* v = values.lane;
  return {{to_int8(v[0], v[1], v[2], v[3]), to_int8(v[4], v[5], v[6], v[7])}};
}

// The nearest code, saturated, for formats that the GPU has no conversion to. A NaN gives any code.
template <Element kElement>
GQ_DEVICE uint32_t compute_code(float value) {
  constexpr FormatTraits kTraits = traits(kElement);
  const float size = fabsf(scalar::snap(grid_for(kElement), Rounding::kRint, value, 0));
  // With the format's subnormals moved onto float32's, the float's bits are the code.
  const float moved = size * bit_cast<float>((1 - kTraits.min_exponent) << 23);
  return bit_cast<uint32_t>(moved) >> (23 - kTraits.mantissa_bits) |
         sign_code(kTraits, bit_cast<uint32_t>(value));
}

// The same for eight values, packed from the lowest bit up.
template <Element kElement>
GQ_DEVICE uint64_t compute_codes(const Floats& values) {
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kLanes; ++i)
    codes |= uint64_t{compute_code<kElement>(values.lane[i])} << i * traits(kElement).bits;
  return codes;
}

template <Element kElement>
GQ_DEVICE Words<2> encode_fp8(const Floats& values) {
  static_assert(kElement == Element::kE4M3 || kElement == Element::kE5M2);
  if (!converts_to_fp8()) return bit_cast<Words<2>>(compute_codes<kElement>(values));
  constexpr auto kFormat = kElement == Element::kE4M3 ? __NV_E4M3 : __NV_E5M2;
  const float* v = values.lane;
  return {{to_fp8(kFormat, v[0], v[1], v[2], v[3]), to_fp8(kFormat, v[4], v[5], v[6], v[7])}};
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
  encoding.grid = grid_for(element);
  return encoding;
}

// Keeps float16's precision, and sets the last bit if any was dropped. That moves no value onto a tie.
GQ_DEVICE float round_to_odd_half(float value) {
  constexpr uint32_t kDropped = 0x1FFF;
  const auto bits = bit_cast<uint32_t>(value);
  return bit_cast<float>((bits | ((bits & kDropped) + kDropped)) & ~kDropped);
}

// `values` have no more precision than kDtype, and none is NaN.
template <Dtype kDtype>
GQ_DEVICE Words<1> encode_fp4(const Fp4Encoding& encoding, Floats values) {
  // float16 holds a 16-bit dtype's values exactly, but for those far below the first tie.
  if (encoding.down) {
    values =
        each([&](float value) { return scalar::snap(encoding.grid, Rounding::kFloor, value, 0); }, values);
  } else if (kDtype == Dtype::kFloat32) {
    values = each([](float value) { return round_to_odd_half(value); }, values);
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

// A run is the 16 neighbouring values that a thread encodes or decodes at once.
inline constexpr int kRun = 2 * kLanes;

struct RunValues {
  Floats low;
  Floats high;
};

template <class Operation, class... Operands>
GQ_DEVICE RunValues each_of_run(Operation operation, const Operands&... operands) {
  return {each(operation, operands.low...), each(operation, operands.high...)};
}

GQ_DEVICE RunValues splat_run(float value) { return {splat(value), splat(value)}; }

template <Element kElement>
using RunCodes = Words<packed_bytes(kElement, kRun) / 4>;

// encode_scaled() for a run. Without `any_nan`, it has no NaN. An FP8 NaN is left to mark_nans().
template <Element kElement, Dtype kDtype>
GQ_DEVICE RunCodes<kElement> encode_run(const Fp4Encoding& fp4, RunValues run, bool any_nan) {
  constexpr FormatTraits kTraits = traits(kElement);
  if constexpr (kTraits.bits == 8) {
    return join(encode_fp8<kElement>(run.low), encode_fp8<kElement>(run.high));
  } else {
    static_assert(kTraits.nan_code == 0);
    if (any_nan) run = each_of_run([](float value) { return isnan(value) ? 0.0F : value; }, run);
    if constexpr (kTraits.bits == 4) {
      return join(encode_fp4<kDtype>(fp4, run.low), encode_fp4<kDtype>(fp4, run.high));
    } else {
      constexpr int kHalf = kLanes * kTraits.bits;
      const uint64_t high = compute_codes<kElement>(run.high);
      const auto first = bit_cast<Words<2>>(compute_codes<kElement>(run.low) | high << kHalf);
      return slice<kHalf / 16>(join(first, bit_cast<Words<2>>(high >> (64 - kHalf))), 0);
    }
  }
}

// Both FP4 formats have one encoder, with an Fp4Encoding each.
GQ_HD constexpr Element encoder_for(Element element) {
  return traits(element).bits == 4 ? Element::kE2M1 : element;
}

// with() for the encoders of floating-point elements.
template <class Body>
GQ_DEVICE void with_encoder(Element encoder, Body body) {
  with(encoder, [&](auto which) GQ_INLINED {
    if constexpr (encoder_for(which.value) == which.value && which.value != Element::kInt8) body(which);
  });
}

}  // namespace gatequant::cuda
