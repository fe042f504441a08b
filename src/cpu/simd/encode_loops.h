// Encodes keys, and stores their codes.
#pragma once

#include "cpu/simd/code_writer.h"
#include "cpu/simd/encoder.h"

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

template <class E, Axis kAxis, BlockKind kKind>
void encode_rows(const EncodeJob& shared_job) {
  const EncodeJob job = shared_job;
  RowWriter::Staging staging;
  for (int64_t row = 0; row < job.rows; ++row) {
    CodeWriter<E::kCodeBits> out(job.out.line(row), job.cols, job.pack, job.stream, staging);
    Prefetcher prefetcher(job.prefetch, row);
    for (int64_t col = 0; col < job.cols; col += kStepValues) {
      prefetcher.step();
      Bytes codes[kStepValues / kBytes];
      GQ_FOR_STEP(i, kBytes) codes[i / kBytes] = encode_vector<E, kAxis, kKind>(job, row, col + i);
      out.put(codes, col);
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

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
