// The block recipes against their definitions, and Philox against its authors' known answers.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "numerics/scalar.h"

namespace gatequant {
namespace {

template <int kRounds>
std::array<uint32_t, 4> philox_of(uint64_t key, scalar::Counter counter) {
  const scalar::Counter drawn = scalar::philox<kRounds>(key, counter);
  std::array<uint32_t, 4> words{};
  for (size_t i = 0; i < words.size(); ++i) words[i] = static_cast<uint32_t>(drawn.word[i]);
  return words;
}

// From Random123's kat_vectors.
TEST(Philox, KnownAnswers) {
  using Answer = std::array<uint32_t, 4>;
  const scalar::Counter pi{{0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}};
  EXPECT_EQ(philox_of<7>(0, {}), (Answer{0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48}));
  EXPECT_EQ(philox_of<7>(0x299F31D0A4093822, pi), (Answer{0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A}));
  EXPECT_EQ(philox_of<10>(0, {}), (Answer{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
}

template <class Visit>
void for_each_float_element(Visit visit) {
  for (const Choice<Element>& choice : kChoices<Element>) {
    if (choice.value != Element::kInt8) visit(choice.value);
  }
}

TEST(Snap, EqualsIntegerRounding) {
  for_each_float_element([](Element element) {
    for (const Rounding rounding : {Rounding::kRint, Rounding::kFloor, Rounding::kAway}) {
      for (uint32_t top = 0; top <= 0xFFFF; ++top) {
        for (const uint32_t low : {0U, 1U, 0xFFFFU}) {
          const auto value = bit_cast<float>(top << 16 | low);
          if (std::isnan(value)) continue;
          ASSERT_EQ(bit_cast<uint32_t>(scalar::snap(grid_for(element), rounding, value, 0)),
                    decode_bits(traits(element), encode(element, rounding, value, 0)))
              << word_for(element) << ' ' << word_for(rounding) << ' ' << value;
        }
      }
    }
  });
}

TEST(Snap, StochasticRoundingGoesUpAsOftenAsTheRemainderSays) {
  for_each_float_element([](Element element) {
    for (uint32_t code = 0; code < traits(element).largest_code; ++code) {
      const float low = decode(traits(element), code);
      const float high = decode(traits(element), code + 1);
      for (const int remainder : {0, 1, 77, 128, 255}) {
        for (const float sign : {1.0F, -1.0F}) {
          int ups = 0;
          for (int random = 0; random < 256; ++random) {
            const float got = sign * scalar::snap(grid_for(element), Rounding::kStochastic,
                                                  sign * (low + (high - low) * remainder / 256), random);
            ASSERT_TRUE((got == low || got == high) && !std::signbit(got));
            ups += got == high ? 1 : 0;
          }
          ASSERT_EQ(ups, remainder) << word_for(element) << " above " << low;
        }
      }
    }
  });
}

TEST(FloatScale, RoundsUpToAPowerOfTwo) {
  const Grid grid = grid_for(Element::kE4M3);
  EXPECT_EQ(scalar::float_scale(grid, true, 0), 0);
  for (uint32_t bits = 448; bits < kInfinityBits; bits += bits < 0x10000 ? 1 : 0x3FFF) {
    const float exact = bit_cast<float>(bits) / 448;
    ASSERT_EQ(scalar::float_scale(grid, true, bit_cast<float>(bits)),
              std::exp2(std::ceil(std::log2(double{exact}))));
  }
}

TEST(Search, TriesTwelveCodesAroundAnE4M3Scale) {
  for (int code = 0; code <= 0x7E; ++code) {
    auto search = scalar::Search::around(true, {}, decode(traits(Element::kE4M3), code));
    for (int step = -3; step <= 8; ++step) {
      ASSERT_EQ(search.take({}).scale, decode(traits(Element::kE4M3), std::clamp(code + step, 1, 0x7E)))
          << code << ' ' << step;
    }
  }
}

TEST(Hadamard, IsTheSignedSylvesterMatrixAndIsUndone) {
  const std::string_view signs = "+++-+------+-+--";
  for (unsigned i = 0; i < kHadamardRows; ++i) {
    float rows[kHadamardRows] = {};
    rows[i] = 4;
    scalar::hadamard<false>(rows);
    for (unsigned j = 0; j < kHadamardRows; ++j)
      EXPECT_EQ(rows[j], (signs[i] == '+') == (std::popcount(i & j) % 2 == 0) ? 1 : -1);
    scalar::hadamard<true>(rows);
    for (unsigned j = 0; j < kHadamardRows; ++j) EXPECT_EQ(rows[j], i == j ? 4 : 0);
  }
}

}  // namespace
}  // namespace gatequant
