// Codes and scales back to values, by way of float16, which every format fits in and hardware can widen.
#pragma once

#include <array>

#include "cpu/simd/convert.h"
#include "cpu/simd/row_writer.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// An E5M2 code is the upper byte of a float16, and E5M2 holds every FP4 value.
constexpr std::array<uint8_t, 16> as_e5m2(Element fp4) {
  std::array<uint8_t, 16> codes{};
  for (uint32_t code = 0; code < 16; ++code) {
    const uint32_t bits = decode_bits(traits(fp4), code);
    constexpr FormatTraits kE5M2 = traits(Element::kE5M2);
    codes[code] =
        static_cast<uint8_t>(sign_code(kE5M2, bits) | round_magnitude(kE5M2, Rounding::kRint, bits, 0));
  }
  return codes;
}
template <Element kElement>
inline constexpr std::array<uint8_t, 16> kAsE5M2 = as_e5m2(kElement);

HWY_INLINE Words fp4_as_float16(Words nibbles, const std::array<uint8_t, 16>& table) {
  const Bytes index = hn::BitCast(du8, nibbles & words_of(15));
  return hn::ShiftLeft<8>(hn::BitCast(du16, lookup16(hn::LoadDup128(du8, table.data()), index)));
}

// E4M3's values come out 256 times too small. Every NaN becomes the one NaN, which products keep.
template <Element kElement>
HWY_INLINE Words fp8_as_float16(hn::Vec<decltype(du8_half)> codes) {
  const auto extended = hn::PromoteTo(di16, hn::BitCast(hn::RebindToSigned<decltype(du8_half)>(), codes));
  const Words bits = kElement == Element::kE4M3
                         ? hn::ShiftLeft<7>(hn::BitCast(du16, extended)) & words_of(0xBFFF)
                         : hn::ShiftLeft<8>(hn::BitCast(du16, extended));
  constexpr int16_t kLastNumber = greater(traits(kElement).largest_code, traits(kElement).infinity_code);
  const auto is_nan = (extended & hn::Set(di16, 0x7F)) > hn::Set(di16, kLastNumber);
  return hn::IfThenElse(hn::RebindMask(du16, is_nan), words_of(traits(Dtype::kFloat16).nan_code), bits);
}

template <Element kElement, Packing kPacking>
void widen_codes(const uint8_t* codes, int64_t count, uint16_t* float16) {
  for (int64_t col = 0; col < count; col += kWords) {
    Words values;
    if constexpr (kPacking == Packing::kPairs) {
      const hn::Rebind<uint8_t, decltype(du32)> quarter;
      const auto pairs = hn::PromoteTo(du32, load_up_to(quarter, codes + (col >> 1), (count - col) >> 1));
      values = fp4_as_float16(hn::BitCast(du16, pairs | hn::ShiftLeft<12>(pairs)), kAsE5M2<kElement>);
    } else if constexpr (kPacking == Packing::kBytes) {
      values = fp8_as_float16<kElement>(load_up_to(du8_half, codes + col, count - col));
    } else {
      const Words both = hn::PromoteTo(du16, load_up_to(du8_half, codes + col, count - col));
      values = fp4_as_float16(kPacking == Packing::kLowNibbles ? both : hn::ShiftRight<4>(both),
                              kAsE5M2<kElement>);
    }
    hn::Store(values, du16, float16 + col);
  }
}

inline WidenLoop widen_loop(Element element, Packing packing) {
  return with(element, [&](auto e) -> WidenLoop {
    if constexpr (traits(e()).bits == 4) {
      if (packing == Packing::kPairs) return widen_codes<e(), Packing::kPairs>;
      return packing == Packing::kLowNibbles ? widen_codes<e(), Packing::kLowNibbles>
                                             : widen_codes<e(), Packing::kHighNibbles>;
    } else if constexpr (e() == Element::kInt8) {
      return nullptr;  // no plan has it
    } else {
      static_assert(e() == Element::kE4M3 || e() == Element::kE5M2);
      return widen_codes<e(), Packing::kBytes>;
    }
  });
}

inline bool widen_scales(const uint8_t* bytes, int64_t count, uint8_t large, float* scales) {
  auto highest = hn::Zero(du32);
  for (int64_t i = 0; i < count; i += kFloats) {
    const auto byte = hn::PromoteTo(du32, hn::LoadU(hn::Rebind<uint8_t, decltype(du32)>(), bytes + i));
    const auto bits = hn::Max(hn::ShiftLeft<23>(byte), hn::Set(du32, scale_bits(0)));
    const auto is_nan = byte == hn::Set(du32, kNanScale);
    hn::Store(hn::BitCast(df32, hn::IfThenElse(is_nan, hn::Set(du32, kNanBits), bits)), df32, scales + i);
    highest = hn::Max(
        highest, hn::IfThenElseZero(hn::FirstN(du32, static_cast<size_t>(lesser(count - i, kFloats))), byte));
  }
  return !hn::AllTrue(du32, highest < hn::Set(du32, large));
}

template <Dtype kDtype, Axis kAxis, bool kSaturate>
HWY_INLINE Floats decode_vector(const DecodeRow& row, int64_t col, int64_t offset) {
  const Floats scales =
      kAxis == Axis::kRow
          ? hn::Set(df32, row.scales[static_cast<uint64_t>(col) / kMxBlock + offset / kMxBlock])
          : hn::Load(df32, row.scales + col + offset);
  const auto float16 = hn::BitCast(df16, hn::Load(du16_half, row.float16 + col + offset));
  const Floats elements = hn::PromoteTo(df32, float16) * hn::Set(df32, row.unit);
  const Floats values = elements * scales;
  if constexpr (!kSaturate) return values;
  // As dequantized() does.
  const Floats bound = hn::Set(df32, largest(traits(kDtype)));
  return hn::IfThenElse(hn::And(hn::Abs(values) > bound, hn::IsFinite(elements)),
                        hn::CopySignToAbs(bound, values), values);
}

template <Dtype kDtype, Axis kAxis, bool kSaturate>
void decode_row(const DecodeRow& shared_row) {
  constexpr int64_t kSize = byte_size(kDtype);
  const DecodeRow row = shared_row;
  RowWriter::Staging staging;
  RowWriter out(row.out, row.count * kSize, kStepValues * kSize, row.stream, staging);
  Prefetcher prefetcher(row.prefetch, 0);
  for (int64_t col = 0; col < row.count; col += kStepValues) {
    prefetcher.step();
    GQ_FOR_STEP(i, kWords) {
      const Floats first = decode_vector<kDtype, kAxis, kSaturate>(row, col, i);
      const Floats second = decode_vector<kDtype, kAxis, kSaturate>(row, col, i + kFloats);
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

inline DecodeLoop decode_loop(Dtype dtype, Axis axis, bool saturate) {
  return with(dtype, [&](auto out) -> DecodeLoop {
    if (axis == Axis::kRow)
      return saturate ? decode_row<out(), Axis::kRow, true> : decode_row<out(), Axis::kRow, false>;
    return saturate ? decode_row<out(), Axis::kCol, true> : decode_row<out(), Axis::kCol, false>;
  });
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
