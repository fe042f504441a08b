// For keys: each block's largest magnitude, and its scale.
#pragma once

#include "cpu/code_tables.h"
#include "cpu/simd/primitives.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// Keys are doubled to shed their signs. As unsigned numbers they are then in order, NaNs on top.
template <bool kColumns>
HWY_INLINE Words measure_block(const uint16_t* keys, uint16_t* col_amax) {
  Words amax = hn::Zero(du16);
  for (int64_t i = 0; i < kMxBlock; i += kWords) {
    const Words key = hn::Load(du16, keys + i);
    const Words doubled = key + key;
    if constexpr (kColumns) hn::Store(hn::Max(hn::Load(du16, col_amax + i), doubled), du16, col_amax + i);
    amax = i == 0 ? doubled : hn::Max(amax, doubled);
  }
  return amax;
}

// Halves the lanes that each has, and interleaves the two, within each 128 bits.
HWY_INLINE Words fold(Words a, Words b) {
  return hn::Max(hn::InterleaveLower(du16, a, b), hn::InterleaveUpper(du16, a, b));
}

template <class D>
HWY_INLINE hn::Vec128<uint16_t> fold_to_128_bits(D /*d*/, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) == 8) {
    return v;
  } else {
    const hn::Half<D> half;
    return fold_to_128_bits(half, hn::Max(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

template <bool kRows, bool kColumns>
void measure_axes(const uint16_t* keys, int64_t count, int64_t width, uint16_t* row_amax,
                  uint16_t* col_amax) {
  int64_t col = 0;
  for (int64_t at = 0; at < count; at += kStripMultiple) {
    Words b[8];
#pragma GCC unroll 8
    for (int64_t i = 0; i < 8; ++i) {
      b[i] = measure_block<kColumns>(keys + at + i * kMxBlock, kColumns ? col_amax + col : nullptr);
      col += kMxBlock;
      if (i % 2 == 1 && col == width) col = 0;
    }
    if constexpr (kRows) {
      const Words all =
          fold(fold(fold(b[0], b[4]), fold(b[2], b[6])), fold(fold(b[1], b[5]), fold(b[3], b[7])));
      hn::Store(fold_to_128_bits(du16, all), hn::Full128<uint16_t>(), row_amax + at / kMxBlock);
    }
  }
}

inline void measure(const uint16_t* keys, int64_t count, int64_t width, uint16_t* row_amax,
                    uint16_t* col_amax) {
  const auto loop = row_amax == nullptr   ? measure_axes<false, true>
                    : col_amax == nullptr ? measure_axes<true, false>
                                          : measure_axes<true, true>;
  loop(keys, count, width, row_amax, col_amax);
}

// scale_byte() on doubled keys.
inline BlockKind scale_blocks(Element element, ScaleRule rule, const uint16_t* amax, int64_t count,
                              const BlockScales& out) {
  const Words carry = words_of(scale_carry(element, rule) >> 16 << 1);
  const Words emax = words_of(traits(element).emax());
  const Words depth = words_of(cutoff_depth(element));
  const BlockScales to = out;
  Words highest = hn::Zero(du16);
  Words tiny = hn::Zero(du16);
  for (int64_t i = 0; i < count; i += kWords) {
    Words key = hn::Load(du16, amax + i);
    if (count - i < kWords) key = hn::IfThenElseZero(hn::FirstN(du16, static_cast<size_t>(count - i)), key);
    const Words spread = hn::Min(key, hn::SaturatedSub(hn::SaturatedAdd(key, key), words_of(0x100)));
    const Words finite = hn::Min(hn::SaturatedSub(hn::ShiftRight<8>(spread + carry), emax), words_of(254));
    const Words scale = hn::IfThenElse(hn::ShiftRight<8>(key) == words_of(255), words_of(kNanScale), finite);
    highest = hn::Max(highest, scale);
    tiny = tiny | hn::Min(key, hn::SaturatedSub(depth, scale));
    const auto bytes = hn::TruncateTo(du8_half, scale);
    hn::StoreU(bytes, du8_half, to.bytes + i);
    hn::StoreU(hn::SaturatedSub(bytes, hn::Set(du8_half, cutoff_depth(element))), du8_half, to.cutoffs + i);
  }
  if (!hn::AllTrue(du16, tiny == hn::Zero(du16))) return BlockKind::kTiny;
  return hn::AllFalse(du16, highest == words_of(kNanScale)) ? BlockKind::kOrdinary : BlockKind::kNan;
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
