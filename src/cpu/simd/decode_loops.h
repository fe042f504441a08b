// Codes and scales back to values.
#pragma once

#include <array>

#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// An E5M2 code is the upper byte of a float16, and E5M2 holds every FP4 value.
constexpr std::array<uint8_t, 16> as_e5m2(Format fp4) {
  std::array<uint8_t, 16> codes{};
  for (uint32_t code = 0; code < 16; ++code) {
    const uint32_t bits = decode_bits(traits(fp4), code);
    constexpr FormatTraits kE5M2 = traits(Format::kE5M2);
    codes[code] =
        static_cast<uint8_t>(sign_code(kE5M2, bits) | round_magnitude(kE5M2, Rounding::kRint, bits, 0));
  }
  return codes;
}
inline constexpr std::array<uint8_t, 16> kE2M1AsE5M2 = as_e5m2(Format::kE2M1);
inline constexpr std::array<uint8_t, 16> kE1M2AsE5M2 = as_e5m2(Format::kE1M2);

template <class D>
HWY_INLINE hn::Vec<D> load_up_to(D d, const uint8_t* from, int64_t room) {
  if (HWY_LIKELY(room >= static_cast<int64_t>(hn::MaxLanes(d)))) return hn::LoadU(d, from);
  return hn::LoadN(d, from, static_cast<size_t>(room));
}

// The float16 bits of a vector's codes. E4M3's come out 256 times too small.
HWY_INLINE Words load_as_float16(const DecodeRow& row, int64_t col) {
  Words codes;
  if (row.packing == Packing::kPairs) {
    const hn::Rebind<uint8_t, decltype(du32)> quarter;
    const auto pairs =
        hn::PromoteTo(du32, load_up_to(quarter, row.codes + (col >> 1), (row.count - col) >> 1));
    codes = hn::BitCast(du16, pairs | hn::ShiftLeft<12>(pairs));
  } else {
    codes = hn::PromoteTo(du16, load_up_to(du8_half, row.codes + col, row.count - col));
  }
  if (row.packing != Packing::kBytes) {
    if (row.packing == Packing::kHighNibbles) codes = hn::ShiftRight<4>(codes);
    const Bytes table = hn::LoadDup128(du8, (row.format == Format::kE2M1 ? kE2M1AsE5M2 : kE1M2AsE5M2).data());
    codes = hn::BitCast(du16, lookup16(table, hn::BitCast(du8, codes & words_of(15))));
  }
  const Words upper = hn::ShiftLeft<8>(codes);
  if (row.format != Format::kE4M3) return upper;
  const Words bits = hn::BitCast(du16, hn::ShiftRight<1>(hn::BitCast(di16, upper))) & words_of(0xBFFF);
  return bits | hn::VecFromMask(du16, bits + bits == words_of(0x7F00));
}

template <Axes kAxis>
HWY_INLINE Floats load_scales(const uint8_t* scales, int64_t col) {
  const auto bytes =
      kAxis == Axes::kRow
          ? hn::Set(du32, scales[static_cast<uint64_t>(col) / kBlock])
          : hn::PromoteTo(du32, hn::LoadU(hn::Rebind<uint8_t, decltype(du32)>(), scales + col));
  const auto bits = hn::Max(hn::ShiftLeft<23>(bytes), hn::Set(du32, scale_bits(0)));
  return hn::BitCast(df32, hn::IfThenElse(bytes == hn::Set(du32, kNanScale), hn::Set(du32, kNanBits), bits));
}

HWY_INLINE Floats scale_values(hn::Vec<decltype(du16_half)> float16, Floats unit, Floats scales) {
  const Floats values = hn::PromoteTo(df32, hn::BitCast(df16, float16)) * unit * scales;
  return hn::IfThenElse(hn::IsNaN(values), hn::BitCast(df32, hn::Set(du32, kNanBits)), values);
}

template <Dtype kDtype, Axes kAxis>
void decode_row(const DecodeRow& shared_row) {
  const DecodeRow row = shared_row;
  const Floats unit = hn::Set(df32, row.format == Format::kE4M3 ? 256.0F : 1.0F);
  for (int64_t col = 0; col < row.count; col += kWords) {
    const Words float16 = load_as_float16(row, col);
    const Floats scales = load_scales<kAxis>(row.scales, col);
    const Floats first = scale_values(hn::LowerHalf(du16_half, float16), unit, scales);
    const Floats second =
        scale_values(hn::UpperHalf(du16_half, float16), unit,
                     kAxis == Axes::kRow ? scales : load_scales<kAxis>(row.scales, col + kFloats));
    uint8_t* to = row.out + col * byte_size(kDtype);
    const int64_t room = (row.count - col) * byte_size(kDtype);
    if constexpr (kDtype == Dtype::kFloat32) {
      put_up_to(hn::BitCast(du8, first), to, room, row.stream);
      if (room > kBytes) put_up_to(hn::BitCast(du8, second), to + kBytes, room - kBytes, row.stream);
    } else if constexpr (kDtype == Dtype::kFloat16) {
      const Words both = hn::Combine(du16, hn::BitCast(du16_half, hn::DemoteTo(df16, second)),
                                     hn::BitCast(du16_half, hn::DemoteTo(df16, first)));
      put_up_to(hn::BitCast(du8, both), to, room, row.stream);
    } else {
      put_up_to(hn::BitCast(du8, nearest_bfloat16(halves_of<Order::kInTurn>(first, second))), to, room,
                row.stream);
    }
  }
}

inline DecodeLoop decode_loop(Dtype dtype, Axes axis) {
  return with_dtype(dtype, [&](auto out) -> DecodeLoop {
    return axis == Axes::kRow ? decode_row<out(), Axes::kRow> : decode_row<out(), Axes::kCol>;
  });
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
