// Scale rules and element rounding against their definitions, worked out in float64.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <vector>

#include "numerics/scalar.h"

namespace gatequant {
namespace {

struct Definition {
  const char* name;
  Element format;
  int mantissa_bits;
  int min_exponent;
  int emax;
  double largest;
  friend std::ostream& operator<<(std::ostream& out, const Definition& d) { return out << d.name; }

  // Every magnitude, in the order of the codes.
  std::vector<double> magnitudes() const {
    std::vector<double> all = {0};
    while (all.back() < largest) {
      all.push_back(all.back() +
                    std::ldexp(1, std::max(std::ilogb(all.back()), min_exponent) - mantissa_bits));
    }
    return all;
  }
};

int scale_exponent(const Definition& d, ScaleRule rule, double amax) {
  const int floor_log2 = std::ilogb(amax);
  if (rule == ScaleRule::kFloor) return floor_log2 - d.emax;
  if (rule == ScaleRule::kCeil) return floor_log2 + (amax > std::ldexp(1, floor_log2) ? 1 : 0) - d.emax;
  if (rule == ScaleRule::kEven) {
    const double step = std::ldexp(1, floor_log2 - d.mantissa_bits);
    return std::ilogb(std::round(amax / step) * step) - d.emax;
  }
  int smallest = floor_log2 - d.emax - 2;
  while (std::ldexp(amax, -smallest) > d.largest) ++smallest;
  return smallest;
}

size_t magnitude_code(const std::vector<double>& magnitudes, Rounding rounding, double value) {
  const double size = std::min(std::abs(value), magnitudes.back());
  const size_t above = std::ranges::lower_bound(magnitudes, size) - magnitudes.begin();
  if (magnitudes[above] == size) return above;
  if (rounding == Rounding::kFloor) return value < 0 ? above : above - 1;
  const double middle = (magnitudes[above - 1] + magnitudes[above]) / 2;
  if (size == middle) return rounding == Rounding::kAway ? above : above / 2 * 2;
  return size > middle ? above : above - 1;
}

// Each bfloat16 magnitude and its two float32 neighbours: on and beside every threshold of every rule.
std::vector<float> finite_magnitudes() {
  std::vector<float> all;
  for (uint32_t bits = 0; bits < kInfinityBits; bits += 0x10000) {
    for (const uint32_t low : {0U, 1U, 0xFFFFU}) all.push_back(bit_cast<float>(bits + low));
  }
  return all;
}

class EachFormat : public testing::TestWithParam<Definition> {};

INSTANTIATE_TEST_SUITE_P(Scales, EachFormat,
                         testing::Values(Definition{"E5M2", Element::kE5M2, 2, -14, 15, 57344},
                                         Definition{"E4M3", Element::kE4M3, 3, -6, 8, 448},
                                         Definition{"E2M3", Element::kE2M3, 3, 0, 2, 7.5},
                                         Definition{"E3M2", Element::kE3M2, 2, -2, 4, 28},
                                         Definition{"E2M1", Element::kE2M1, 1, 0, 2, 6},
                                         Definition{"E1M2", Element::kE1M2, 2, 0, 0, 1.75}),
                         testing::PrintToStringParamName());

TEST_P(EachFormat, ScaleRules) {
  const Definition& d = GetParam();
  for (const ScaleRule rule : {ScaleRule::kRceil, ScaleRule::kFloor, ScaleRule::kCeil, ScaleRule::kEven}) {
    const auto byte = [&](float amax) {
      return scale_byte(magnitude_bits(amax), scale_carry(d.format, rule), traits(d.format).emax());
    };
    for (const float amax : finite_magnitudes()) {
      const int want = amax == 0 ? 0 : std::clamp(scale_exponent(d, rule, amax) + 127, 0, 254);
      ASSERT_EQ(byte(amax), want) << "rule " << static_cast<int>(rule) << ", amax " << std::hexfloat << amax;
    }
    EXPECT_EQ(byte(INFINITY), 255);
    EXPECT_EQ(byte(NAN), 255);
  }
}

TEST_P(EachFormat, ElementsAreRoundedOnce) {
  const Definition& d = GetParam();
  const std::vector<double> magnitudes = d.magnitudes();
  const size_t sign = std::bit_ceil(magnitudes.size());
  for (const Rounding rounding : {Rounding::kRint, Rounding::kFloor, Rounding::kAway}) {
    for (const int scale : {0, 1, 127, 254}) {
      for (const float size : finite_magnitudes()) {
        for (const float value : {size, -size}) {
          const size_t want = magnitude_code(magnitudes, rounding, std::ldexp(double{value}, 127 - scale));
          ASSERT_EQ(encode_mx(d.format, rounding, value, scale), want | (std::signbit(value) ? sign : 0))
              << "rounding " << static_cast<int>(rounding) << ", scale " << scale << ", value " << value;
        }
      }
    }
  }
}

TEST_P(EachFormat, EveryCodeUnderEveryScale) {
  const Definition& d = GetParam();
  const std::vector<double> magnitudes = d.magnitudes();
  const auto value = [&](size_t code, int scale, Dtype dtype) {
    return dequantized(decode(traits(d.format), code), bit_cast<float>(scale_bits(scale)), dtype);
  };
  for (size_t code = 0; code < magnitudes.size(); ++code) {
    for (int scale = 0; scale < 255; ++scale) {
      const double want = std::ldexp(magnitudes[code], scale - 127);
      ASSERT_EQ(value(code, scale, Dtype::kFloat32), static_cast<float>(std::min<double>(want, FLT_MAX)));
      ASSERT_EQ(value(code, scale, Dtype::kFloat16), static_cast<float>(std::min(want, 65504.0)));
    }
    EXPECT_TRUE(std::isnan(value(code, 255, Dtype::kFloat32)));
  }
}

TEST(Scales, Float32ScalesAndInt8) {
  const auto float_scale = [](Element element, uint32_t amax) {
    return scalar::float_scale(grid_for(element), false, bit_cast<float>(amax));
  };
  EXPECT_EQ(float_scale(Element::kInt8, magnitude_bits(254)), 2);
  EXPECT_EQ(float_scale(Element::kE4M3, magnitude_bits(-112)), 0.25);
  EXPECT_EQ(float_scale(Element::kInt8, 0), 0);
  EXPECT_TRUE(std::isnan(float_scale(Element::kE4M3, kInfinityBits)));
  for (const auto& [value, code] : {std::pair{0.5F, 0},
                                    {1.5F, 2},
                                    {-2.5F, -2},
                                    {127.5F, 127},
                                    {-128.5F, -128},
                                    {INFINITY, 127},
                                    {-1e30F, -128},
                                    {NAN, 0}}) {
    EXPECT_EQ(encode_int8(value), code) << value;
  }
}

}  // namespace
}  // namespace gatequant
