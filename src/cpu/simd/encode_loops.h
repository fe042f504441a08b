// The last stages: encode, and store.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/encoder.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// Of one byte for each block along `kAxis`, those of the vector at (row, col).
template <Axes kAxis>
HWY_INLINE Bytes per_value(const uint8_t* per_block, int64_t width, int64_t row, int64_t col) {
  if constexpr (kAxis == Axes::kCol) return hn::Load(du8, per_block + col);
  const uint8_t* first = per_block + static_cast<uint64_t>(row * width + col) / kBlock;
  if constexpr (kBytes <= kBlock) return hn::Set(du8, *first);
  return lookup16(hn::LoadDup128(du8, first), hn::ShiftRight<5>(hn::Iota(du8, 0)));
}

template <class E, Axes kAxis, Care kCare>
HWY_INLINE Bytes encode_vector(const EncodeJob& job, int64_t row, int64_t col) {
  const int64_t at = row * job.width + col;
  const Parts parts = kAxis == Axes::kRow ? E::parts_of(load_fields(job.keys + at))
                                          : E::load_parts(job.parts + at * E::kPartBytes);
  if (kAxis == Axes::kRow && job.parts != nullptr) E::store_parts(parts, job.parts + at * E::kPartBytes);
  if constexpr (kCare == Care::kNone)
    return E::encode(parts, per_value<kAxis>(job.scales.floors, job.width, row, col));
  const Bytes scale = per_value<kAxis>(job.scales.bytes, job.width, row, col);
  if constexpr (kCare == Care::kNan) {
    return E::poison(E::encode(parts, per_value<kAxis>(job.scales.floors, job.width, row, col)), scale);
  }
  const Normalized normalized =
      job.lifted != nullptr ? normalize_lifted(job.lifted + at) : normalize(parts.fields.signed_mantissa);
  return E::poison(E::encode_tiny(parts.fields, normalized, scale), scale);
}

HWY_INLINE void put_nibbles(Bytes codes, uint8_t* to, int64_t room, bool stream) {
  const auto packed = hn::TruncateTo(du8_half, hn::BitCast(du16, codes | shift_pairs_right<4>(codes)));
  if (HWY_LIKELY(room >= kBytes / 2)) {
    put(packed, du8_half, to, stream && kBytes >= 32);
  } else {
    hn::StoreN(packed, du8_half, to, static_cast<size_t>(greater<int64_t>(room, 0)));
  }
}

HWY_INLINE void keep_pace(const Prefetch& ahead, int64_t row, int64_t col) {
  if (col % kVectorBytes == 0)
    prefetch(ahead.rows.line(row) + static_cast<uint64_t>(col) / kVectorBytes * ahead.bytes, ahead.bytes);
}

template <class E, Axes kAxis, Care kCare>
void encode_rows(const EncodeJob& shared_job) {
  const EncodeJob job = shared_job;
  for (int64_t row = 0; row < job.rows; ++row) {
    uint8_t* out = job.out.line(row);
    for (int64_t col = 0; col < job.cols; col += kBytes) {
      keep_pace(job.prefetch, row, col);
      const Bytes codes = encode_vector<E, kAxis, kCare>(job, row, col);
      if (E::kFp4 && job.pack) {
        put_nibbles(codes, out + (col >> 1), (job.cols - col) >> 1, job.stream);
      } else {
        put_up_to(codes, out + col, job.cols - col, job.stream);
      }
    }
  }
}

template <class E>
void store_parts_only(const EncodeJob& shared_job) {
  const EncodeJob job = shared_job;
  for (int64_t row = 0; row < job.rows; ++row) {
    for (int64_t col = 0; col < job.cols; col += kBytes) {
      keep_pace(job.prefetch, row, col);
      const int64_t at = row * job.width + col;
      E::store_parts(E::parts_of(load_fields(job.keys + at)), job.parts + at * E::kPartBytes);
    }
  }
}

template <Format kFormat, Rounding kRounding>
Encoders encoders_for() {
  using E = Encoder<kFormat, kRounding>;
  using enum Care;
  return {{encode_rows<E, Axes::kRow, kNone>, encode_rows<E, Axes::kRow, kNan>,
           encode_rows<E, Axes::kRow, kTiny>},
          {encode_rows<E, Axes::kCol, kNone>, encode_rows<E, Axes::kCol, kNan>,
           encode_rows<E, Axes::kCol, kTiny>},
          store_parts_only<E>,
          E::kPartBytes};
}

template <Format kFormat>
Encoders fp4_encoders(Rounding rounding) {
  if (rounding == Rounding::kFloor) return encoders_for<kFormat, Rounding::kFloor>();
  if (rounding == Rounding::kAway) return encoders_for<kFormat, Rounding::kAway>();
  return encoders_for<kFormat, Rounding::kRint>();
}

inline Encoders encoders(Format format, Rounding rounding) {
  if (format == Format::kE5M2) return encoders_for<Format::kE5M2, Rounding::kRint>();
  if (format == Format::kE4M3) return encoders_for<Format::kE4M3, Rounding::kRint>();
  return format == Format::kE2M1 ? fp4_encoders<Format::kE2M1>(rounding)
                                 : fp4_encoders<Format::kE1M2>(rounding);
}

template <RowFormat kFormat>
HWY_INLINE Bytes encode_quotients(const Float& quotients) {
  if constexpr (kFormat == RowFormat::kInt8) return to_int8(quotients);
  const auto& [a, b, c, d] = quotients.v;
  using E = Encoder<Format::kE4M3, Rounding::kRint>;
  const Fields fields =
      fields_of(sticky_keys(halves_of<Order::kInTurn>(a, b)), sticky_keys(halves_of<Order::kInTurn>(c, d)));
  // A NaN's exponent is the NaN scale's byte, and here NaNs come in whole blocks.
  return E::poison(E::encode(E::parts_of(fields), bytes_of(kScaleBias - floor_depth(Format::kE4M3))),
                   fields.exponent);
}

template <RowFormat kFormat>
void encode_scaled_as(const ScaledRow& shared_row) {
  const ScaledRow row = shared_row;
  for (int64_t col = 0; col < row.count; col += kBytes) {
    keep_pace(row.prefetch, 0, col);
    const Float by = splat(divisor(row.scales[static_cast<uint64_t>(col) / kWideBlock]));
    const Bytes codes = encode_quotients<kFormat>(load<Dtype::kFloat32>(row.values, col) / by);
    put_up_to(codes, row.out + col, row.count - col, row.stream);
  }
}

inline void encode_scaled(RowFormat format, const ScaledRow& row) {
  (format == RowFormat::kInt8 ? encode_scaled_as<RowFormat::kInt8> : encode_scaled_as<RowFormat::kE4M3>)(row);
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
