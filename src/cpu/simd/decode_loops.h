// Codes and scales back to values, by way of float16, which every format fits in and hardware can widen.
#pragma once

#include <array>

#include "cpu/simd/convert.h"
#include "cpu/simd/row_writer.h"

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

HWY_INLINE Words fp4_as_float16(Words nibbles, const std::array<uint8_t, 16>& table) {
  const Bytes index = hn::BitCast(du8, nibbles & words_of(15));
  return hn::ShiftLeft<8>(hn::BitCast(du16, lookup16(hn::LoadDup128(du8, table.data()), index)));
}

// E4M3's values come out 256 times too small. Every NaN becomes the one NaN, which products keep.
template <Format kFormat>
HWY_INLINE Words fp8_as_float16(hn::Vec<decltype(du8_half)> codes) {
  const auto extended = hn::PromoteTo(di16, hn::BitCast(hn::RebindToSigned<decltype(du8_half)>(), codes));
  const Words bits = kFormat == Format::kE4M3
                         ? hn::ShiftLeft<7>(hn::BitCast(du16, extended)) & words_of(0xBFFF)
                         : hn::ShiftLeft<8>(hn::BitCast(du16, extended));
  constexpr int16_t kLastNumber = greater(traits(kFormat).largest_code, traits(kFormat).infinity_code);
  const auto is_nan = (extended & hn::Set(di16, 0x7F)) > hn::Set(di16, kLastNumber);
  return hn::IfThenElse(hn::RebindMask(du16, is_nan), words_of(traits(Dtype::kFloat16).nan_code), bits);
}

template <Format kFormat, Packing kPacking>
void widen_codes(const uint8_t* codes, int64_t count, uint16_t* float16) {
  const auto& table = kFormat == Format::kE2M1 ? kE2M1AsE5M2 : kE1M2AsE5M2;
  for (int64_t col = 0; col < count; col += kWords) {
    Words values;
    if constexpr (kPacking == Packing::kPairs) {
      const hn::Rebind<uint8_t, decltype(du32)> quarter;
      const auto pairs = hn::PromoteTo(du32, load_up_to(quarter, codes + (col >> 1), (count - col) >> 1));
      values = fp4_as_float16(hn::BitCast(du16, pairs | hn::ShiftLeft<12>(pairs)), table);
    } else if constexpr (kPacking == Packing::kBytes) {
      values = fp8_as_float16<kFormat>(load_up_to(du8_half, codes + col, count - col));
    } else {
      const Words both = hn::PromoteTo(du16, load_up_to(du8_half, codes + col, count - col));
      values = fp4_as_float16(kPacking == Packing::kLowNibbles ? both : hn::ShiftRight<4>(both), table);
    }
    hn::Store(values, du16, float16 + col);
  }
}

template <Format kFormat>
WidenLoop fp4_widen_loop(Packing packing) {
  if (packing == Packing::kPairs) return widen_codes<kFormat, Packing::kPairs>;
  return packing == Packing::kLowNibbles ? widen_codes<kFormat, Packing::kLowNibbles>
                                         : widen_codes<kFormat, Packing::kHighNibbles>;
}

inline WidenLoop widen_loop(Format format, Packing packing) {
  if (format == Format::kE5M2) return widen_codes<Format::kE5M2, Packing::kBytes>;
  if (format == Format::kE4M3) return widen_codes<Format::kE4M3, Packing::kBytes>;
  return format == Format::kE2M1 ? fp4_widen_loop<Format::kE2M1>(packing)
                                 : fp4_widen_loop<Format::kE1M2>(packing);
}

inline void widen_scales(const uint8_t* bytes, int64_t count, float* scales) {
  for (int64_t i = 0; i < count; i += kFloats) {
    const auto byte = hn::PromoteTo(du32, hn::LoadU(hn::Rebind<uint8_t, decltype(du32)>(), bytes + i));
    const auto bits = hn::Max(hn::ShiftLeft<23>(byte), hn::Set(du32, scale_bits(0)));
    const auto is_nan = byte == hn::Set(du32, kNanScale);
    hn::Store(hn::BitCast(df32, hn::IfThenElse(is_nan, hn::Set(du32, kNanBits), bits)), df32, scales + i);
  }
}

template <Axes kAxis>
HWY_INLINE Floats decode_vector(const DecodeRow& row, int64_t col, int64_t offset) {
  const Floats scales = kAxis == Axes::kRow
                            ? hn::Set(df32, row.scales[static_cast<uint64_t>(col) / kBlock + offset / kBlock])
                            : hn::Load(df32, row.scales + col + offset);
  const auto float16 = hn::BitCast(df16, hn::Load(du16_half, row.float16 + col + offset));
  return hn::PromoteTo(df32, float16) * hn::Set(df32, row.unit) * scales;
}

template <Dtype kDtype, Axes kAxis>
void decode_row(const DecodeRow& shared_row) {
  constexpr int64_t kSize = byte_size(kDtype);
  const DecodeRow row = shared_row;
  RowWriter::Staging staging;
  RowWriter out(row.out, row.count * kSize, kStepValues * kSize, row.stream, staging);
  Prefetcher prefetcher(row.prefetch, 0);
  for (int64_t col = 0; col < row.count; col += kStepValues) {
    prefetcher.step();
    GQ_FOR_STEP(i, kWords) {
      const Floats first = decode_vector<kAxis>(row, col, i);
      const Floats second = decode_vector<kAxis>(row, col, i + kFloats);
      const int64_t at = (col + i) * kSize;
      if constexpr (kDtype == Dtype::kFloat32) {
        out.put(hn::BitCast(du8, first), du8, at);
        out.put(hn::BitCast(du8, second), du8, at + kBytes);
      } else if constexpr (kDtype == Dtype::kFloat16) {
        const Words both = hn::Combine(du16, hn::BitCast(du16_half, hn::DemoteTo(df16, second)),
                                       hn::BitCast(du16_half, hn::DemoteTo(df16, first)));
        out.put(hn::BitCast(du8, both), du8, at);
      } else {
        out.put(hn::BitCast(du8, nearest_bfloat16(halves_of<Order::kInTurn>(first, second))), du8, at);
      }
    }
    out.reach((col + kStepValues) * kSize);
  }
  out.finish();
}

inline DecodeLoop decode_loop(Dtype dtype, Axes axis) {
  return with_dtype(dtype, [&](auto out) -> DecodeLoop {
    return axis == Axes::kRow ? decode_row<out(), Axes::kRow> : decode_row<out(), Axes::kCol>;
  });
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
