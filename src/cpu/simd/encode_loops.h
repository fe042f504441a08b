// The last stages: encode, and store.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/encoder.h"
#include "cpu/simd/row_writer.h"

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
  const Fields fields =
      kAxis == Axes::kRow ? load_fields(job.keys + at) : load_split(job.fields + at * kFieldBytes);
  if (kAxis == Axes::kRow && job.fields != nullptr) store_split(fields, job.fields + at * kFieldBytes);

  if constexpr (kCare == Care::kNone)
    return E::encode(fields, per_value<kAxis>(job.scales.floors, job.width, row, col));
  const Bytes scale = per_value<kAxis>(job.scales.bytes, job.width, row, col);
  if constexpr (kCare == Care::kNan) {
    return E::poison(E::encode(fields, per_value<kAxis>(job.scales.floors, job.width, row, col)), scale);
  }
  const Normalized normalized =
      job.lifted != nullptr ? normalize_lifted(job.lifted + at) : normalize(fields.signed_mantissa);
  return E::poison(E::encode_tiny(fields, normalized, scale), scale);
}

// Each pair of FP4 codes, in the low byte of its word.
HWY_INLINE Bytes join_nibbles(Bytes codes) { return codes | shift_pairs_right<4>(codes); }

HWY_INLINE void put_nibbles(const Bytes* codes, const RowWriter& out, int64_t at) {
  if constexpr (kBytes == kStepValues) {
    out.put(hn::TruncateTo(du8_half, hn::BitCast(du16, join_nibbles(codes[0]))), du8_half, at);
  } else {
    for (int64_t i = 0; i < kStepValues / kBytes; i += 2) {
      out.put(hn::ConcatEven(du8, join_nibbles(codes[i + 1]), join_nibbles(codes[i])), du8,
              at + i / 2 * kBytes);
    }
  }
}

template <class E, Axes kAxis, Care kCare>
void encode_rows(const EncodeJob& shared_job) {
  const EncodeJob job = shared_job;
  const int shift = E::kFp4 && job.pack ? 1 : 0;
  RowWriter::Staging staging;
  for (int64_t row = 0; row < job.rows; ++row) {
    RowWriter out(job.out.line(row), job.cols >> shift, kStepValues >> shift, job.stream, staging);
    Prefetcher prefetcher(job.prefetch, row);
    for (int64_t col = 0; col < job.cols; col += kStepValues) {
      prefetcher.step();
      Bytes codes[kStepValues / kBytes];
      GQ_FOR_STEP(i, kBytes) codes[i / kBytes] = encode_vector<E, kAxis, kCare>(job, row, col + i);
      if (shift == 1) {
        put_nibbles(codes, out, col >> 1);
      } else {
        GQ_FOR_STEP(i, kBytes) out.put(codes[i / kBytes], du8, col + i);
      }
      out.reach((col + kStepValues) >> shift);
    }
    out.finish();
  }
}

inline void split_keys(const EncodeJob& shared_job) {
  const EncodeJob job = shared_job;
  for (int64_t row = 0; row < job.rows; ++row) {
    Prefetcher prefetcher(job.prefetch, row);
    for (int64_t col = 0; col < job.cols; col += kStepValues) {
      prefetcher.step();
      GQ_FOR_STEP(i, kBytes) {
        const int64_t at = row * job.width + col + i;
        store_split(load_fields(job.keys + at), job.fields + at * kFieldBytes);
      }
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
           encode_rows<E, Axes::kCol, kTiny>}};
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
  return E::poison(E::encode(fields, bytes_of(kScaleBias - floor_depth(Format::kE4M3))), fields.exponent);
}

// IEEE 754's quotients where has_safe_reciprocal(by), at half the cost of dividing. The residual is negated
// so that a zero keeps its sign.
HWY_INLINE Float divide_by_reciprocal(const Float& values, float by, float inverse) {
  const Float estimate = values * splat(inverse);
  GQ_RETURN_EACH(hn::NegMulAdd(hn::Set(df32, inverse),
                               hn::MulSub(hn::Set(df32, by), estimate.v[i], values.v[i]), estimate.v[i]));
}

template <RowFormat kFormat, bool kByReciprocal>
void encode_scaled_as(const ScaledRow& shared_row, const float* divisors, const float* inverses) {
  const ScaledRow row = shared_row;
  RowWriter::Staging staging;
  RowWriter out(row.out, row.count, kStepValues, row.stream, staging);
  Prefetcher prefetcher(row.prefetch, 0);
  for (int64_t col = 0; col < row.count; col += kStepValues) {
    prefetcher.step();
    const uint64_t block = static_cast<uint64_t>(col) / kWideBlock;
    GQ_FOR_STEP(i, kBytes) {
      const Float values = load<Dtype::kFloat32>(row.values, col + i);
      const Float quotients = kByReciprocal ? divide_by_reciprocal(values, divisors[block], inverses[block])
                                            : values / splat(divisors[block]);
      out.put(encode_quotients<kFormat>(quotients), du8, col + i);
    }
    out.reach(col + kStepValues);
  }
  out.finish();
}

inline void encode_scaled(RowFormat format, const ScaledRow& row) {
  using enum RowFormat;
  float divisors[kMaxRun / kWideBlock];
  float inverses[kMaxRun / kWideBlock];
  bool safe = true;
  for (int64_t block = 0; block * kWideBlock < row.count; ++block) {
    divisors[block] = divisor(row.scales[block]);
    inverses[block] = 1 / divisors[block];
    safe &= has_safe_reciprocal(divisors[block]);
  }
  const auto loop = format == kInt8 ? (safe ? encode_scaled_as<kInt8, true> : encode_scaled_as<kInt8, false>)
                                    : (safe ? encode_scaled_as<kE4M3, true> : encode_scaled_as<kE4M3, false>);
  loop(row, divisors, inverses);
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
