// The random bytes of stochastic rounding.
#pragma once

#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<uint64_t> du64;
using Word = hn::Vec<decltype(du64)>;

HWY_INLINE Word word_of(uint32_t value) { return hn::Set(du64, value); }
HWY_INLINE Word product(Word a, uint32_t b) { return hn::MulEven(hn::BitCast(du32, a), hn::Set(du32, b)); }
HWY_INLINE Word high_half(Word a) { return hn::ShiftRight<32>(a); }

#define GQ_RECIPE HWY_INLINE
#include "numerics/philox.inc"
#undef GQ_RECIPE

class RandomRow {
 public:
  // Draws a byte for each of `count` columns from the place that `bits` has.
  HWY_NOINLINE void draw(const RandomBits& bits, uint32_t side, int64_t row, int64_t count) {
    constexpr int64_t kLanes = kBytes / 8;
    const uint64_t key = bits.key();
    skipped_ = bits.first_col % 16;
    // Interleaving works within 128 bits, so even lanes take the first half of the counters.
    const Word lane = hn::Iota(du64, 0);
    const Word order =
        hn::ShiftRight<1>(lane) + hn::IfThenElseZero(hn::TestBit(lane, word_of(1)), word_of(kLanes / 2));
    Word sixteens = order + hn::Set(du64, static_cast<uint64_t>(bits.first_col / 16));
    for (int64_t at = 0; at < skipped_ + count; at += 2 * kBytes, sixteens += word_of(kLanes)) {
      const Counter drawn = random_bytes(key, side, static_cast<uint64_t>(bits.first_row + row), sixteens);
      const auto join = [](Word low, Word high) GQ_STEP {
        return hn::BitCast(du64, hn::InterleaveEven(du32, hn::BitCast(du32, low), hn::BitCast(du32, high)));
      };
      const Word first = join(drawn.word[0], drawn.word[1]);
      const Word second = join(drawn.word[2], drawn.word[3]);
      hn::Store(hn::BitCast(du8, hn::InterleaveLower(du64, first, second)), du8, bytes_ + at);
      hn::Store(hn::BitCast(du8, hn::InterleaveUpper(du64, first, second)), du8, bytes_ + at + kBytes);
    }
  }

  template <Order kOrder>
  HWY_INLINE Float at(int64_t col) const {
    const uint8_t* first = bytes_ + skipped_ + col;
    if constexpr (kOrder == Order::kInTurn) {
      const hn::Rebind<uint8_t, decltype(di32)> quarter;
      GQ_RETURN_EACH(hn::ConvertTo(df32, hn::PromoteTo(di32, hn::LoadU(quarter, first + i * kFloats))));
    }
    Float result;
    GQ_FOR_EACH(i, 2) {
      const Ints pairs = hn::BitCast(di32, hn::PromoteTo(du16, hn::LoadU(du8_half, first + i * kFloats)));
      result.v[i] = hn::ConvertTo(df32, pairs & hn::Set(di32, 0xFF));
      result.v[i + 1] = hn::ConvertTo(df32, hn::ShiftRight<16>(pairs));
    }
    return result;
  }

 private:
  alignas(kCacheLine)
      uint8_t bytes_[kMaxRun + 4 * kStepValues];  // with the skipped bytes and the last draw's excess
  int64_t skipped_ = 0;
};

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
