// The last stages: encode, and store.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/encoder.h"
#include "cpu/simd/row_writer.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// Of one byte for each block along `kAxis`, those of the vector at (row, col).
template <Axis kAxis>
HWY_INLINE Bytes per_value(const uint8_t* per_block, int64_t width, int64_t row, int64_t col) {
  if constexpr (kAxis == Axis::kCol) return hn::Load(du8, per_block + col);
  const uint8_t* first = per_block + static_cast<uint64_t>(row * width + col) / kMxBlock;
  if constexpr (kBytes <= kMxBlock) return hn::Set(du8, *first);
  return lookup16(hn::LoadDup128(du8, first), hn::ShiftRight<5>(hn::Iota(du8, 0)));
}

template <class E, Axis kAxis, BlockKind kKind>
HWY_INLINE Bytes encode_vector(const EncodeJob& job, int64_t row, int64_t col) {
  const int64_t at = row * job.width + col;
  const Fields fields =
      kAxis == Axis::kRow ? load_fields(job.keys + at) : load_split(job.fields + at * kFieldBytes);
  if (kAxis == Axis::kRow && job.fields != nullptr) store_split(fields, job.fields + at * kFieldBytes);

  if constexpr (kKind == BlockKind::kOrdinary)
    return E::encode(fields, per_value<kAxis>(job.scales.cutoffs, job.width, row, col));
  const Bytes scale = per_value<kAxis>(job.scales.bytes, job.width, row, col);
  if constexpr (kKind == BlockKind::kNan) {
    return E::poison(E::encode(fields, per_value<kAxis>(job.scales.cutoffs, job.width, row, col)), scale);
  }
  const Normalized normalized = job.subnormal_keys != nullptr
                                    ? normalize_subnormal_keys(job.subnormal_keys + at)
                                    : normalize(fields.signed_mantissa);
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

template <class E, Axis kAxis, BlockKind kKind>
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
      GQ_FOR_STEP(i, kBytes) codes[i / kBytes] = encode_vector<E, kAxis, kKind>(job, row, col + i);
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

template <Element kElement, Rounding kRounding>
Encoders encoders_for() {
  using enum BlockKind;
  // No plan has the others.
  if constexpr (kElement != Element::kInt8 && (kRounding == Rounding::kRint || traits(kElement).bits == 4)) {
    using E = Encoder<kElement, kRounding>;
    return {{encode_rows<E, Axis::kRow, kOrdinary>, encode_rows<E, Axis::kRow, kNan>,
             encode_rows<E, Axis::kRow, kTiny>},
            {encode_rows<E, Axis::kCol, kOrdinary>, encode_rows<E, Axis::kCol, kNan>,
             encode_rows<E, Axis::kCol, kTiny>}};
  }
  return {};
}

inline Encoders encoders(Element element, Rounding rounding) {
  return with(element,
              [&](auto e) { return with(rounding, [&](auto r) { return encoders_for<e(), r()>(); }); });
}

template <Element kElement>
HWY_INLINE Bytes encode_quotients(const Float& quotients) {
  if constexpr (kElement == Element::kInt8) {
    return to_int8(quotients);
  } else {
    const auto& [a, b, c, d] = quotients.v;
    using E = Encoder<kElement, Rounding::kRint>;
    const Fields fields =
        fields_of(sticky_keys(halves_of<Order::kInTurn>(a, b)), sticky_keys(halves_of<Order::kInTurn>(c, d)));
    // A NaN's exponent is the NaN scale's byte, and here NaNs come in whole blocks.
    return E::poison(E::encode(fields, bytes_of(kScaleBias - cutoff_depth(kElement))), fields.exponent);
  }
}

// IEEE 754's quotients where has_safe_reciprocal(by), at half the cost of dividing. The residual is negated
// so that a zero keeps its sign.
HWY_INLINE Float divide_by_reciprocal(const Float& values, float by, float inverse) {
  const Float estimate = values * splat(inverse);
  GQ_RETURN_EACH(hn::NegMulAdd(hn::Set(df32, inverse),
                               hn::MulSub(hn::Set(df32, by), estimate.v[i], values.v[i]), estimate.v[i]));
}

template <Dtype kDtype, Element kElement, bool kByReciprocal>
void encode_scaled_as(const ScaledRow& shared_row, const float* divisors, const float* inverses) {
  const ScaledRow row = shared_row;
  RowWriter::Staging staging;
  RowWriter out(row.out, row.count, kStepValues, row.stream, staging);
  Prefetcher prefetcher(row.prefetch, 0);
  for (int64_t col = 0; col < row.count; col += kStepValues) {
    prefetcher.step();
    const uint64_t block = static_cast<uint64_t>(col) / kFloatBlock;
    GQ_FOR_STEP(i, kBytes) {
      const Float values = load<kDtype>(row.values, col + i);
      const Float quotients = kByReciprocal ? divide_by_reciprocal(values, divisors[block], inverses[block])
                                            : values / splat(divisors[block]);
      out.put(encode_quotients<kElement>(quotients), du8, col + i);
    }
    out.reach(col + kStepValues);
  }
  out.finish();
}

template <Dtype kDtype, Element kElement>
void encode_scaled(const ScaledRow& row) {
  float divisors[kMaxRun / kFloatBlock];
  float inverses[kMaxRun / kFloatBlock];
  bool safe = true;
  for (int64_t block = 0; block * kFloatBlock < row.count; ++block) {
    divisors[block] = divisor(row.scales[block]);
    inverses[block] = 1 / divisors[block];
    safe &= has_safe_reciprocal(divisors[block]);
  }
  (safe ? encode_scaled_as<kDtype, kElement, true> : encode_scaled_as<kDtype, kElement, false>)(row, divisors,
                                                                                                inverses);
}

inline ScaledLoop scaled_loop(Dtype dtype, Element element) {
  return with(dtype, [&](auto d) {
    return with(element, [&](auto e) -> ScaledLoop {
      if constexpr (traits(e()).bits == 8) return encode_scaled<d(), e()>;
      return nullptr;  // no plan has it
    });
  });
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
