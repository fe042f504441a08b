// The gated activation and its gradients, on chunks.
#pragma once

#include "cuda/chunk.h"

namespace gatequant::cuda {

// Eight gate and up pairs. As they lie in an interleaved x, `first` holds four pairs and `second` the
// next four; in any other x, and after split(), they are the gates and the ups.
template <Dtype kDtype>
struct Pairs {
  Chunk<kDtype> first;
  Chunk<kDtype> second;
};

template <Dtype kDtype>
GQ_DEVICE Pairs<kDtype> split(const Source& source, const Pairs<kDtype>& stored) {
  if (source.gate != GateSide::kInterleaved) return stored;
  const auto both = join(stored.first, stored.second);
  Pairs<kDtype> pairs;
#pragma unroll
  for (size_t i = 0; i < sizeof pairs.first / 4; ++i) {
    const uint32_t a = both.word[2 * i];
    const uint32_t b = both.word[2 * i + 1];
    pairs.first.word[i] = kDtype == Dtype::kFloat32 ? a : __byte_perm(a, b, 0x5410);
    pairs.second.word[i] = kDtype == Dtype::kFloat32 ? b : __byte_perm(a, b, 0x7632);
  }
  return pairs;
}

// Undoes split().
template <Dtype kDtype>
GQ_DEVICE Pairs<kDtype> as_stored(const Source& source, const Pairs<kDtype>& pairs) {
  if (source.gate != GateSide::kInterleaved) return pairs;
  constexpr int kCount = sizeof pairs.first / 4;
  Words<2 * kCount> both;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t gate = pairs.first.word[i];
    const uint32_t up = pairs.second.word[i];
    both.word[2 * i] = kDtype == Dtype::kFloat32 ? gate : __byte_perm(gate, up, 0x5410);
    both.word[2 * i + 1] = kDtype == Dtype::kFloat32 ? up : __byte_perm(gate, up, 0x7632);
  }
  return {slice<kCount>(both, 0), slice<kCount>(both, kCount)};
}

// From global memory, as stored. Pairs past the row's end are zeros.
template <Dtype kDtype>
GQ_DEVICE Pairs<kDtype> load_pairs(const Source& source, int64_t row, int64_t pair) {
  const bool interleaved = source.gate == GateSide::kInterleaved;
  const int64_t left = (source.pairs() - pair) * (interleaved ? 2 : 1);
  const int64_t first = source.gate_col(pair);
  const int64_t second = interleaved ? first + kLanes : source.up_col(pair);
  const uint8_t* line = source.x.line(row);
  return {load_chunk<kDtype>(line + first * byte_size(kDtype), left),
          load_chunk<kDtype>(line + second * byte_size(kDtype), interleaved ? left - kLanes : left)};
}

// All threads take the same branches below. Choosing there costs a few instructions a chunk, where a kernel
// for each choice would multiply the code around it.

template <Dtype kDtype>
GQ_DEVICE Floats capped_gates(const Glu& glu, const Chunk<kDtype>& gates) {
  return glu.modified ? cap(widen<kDtype>(gates), glu.limit) : widen<kDtype>(gates);
}

template <Dtype kDtype>
GQ_DEVICE Chunk<kDtype> forward(const Source& source, int64_t row, const Pairs<kDtype>& stored) {
  using enum Activation;
  const Glu& glu = source.glu;
  const Pairs<kDtype> pairs = split(source, stored);
  const Floats gate = capped_gates<kDtype>(glu, pairs.first);
  const Floats activated = glu.activation == kSilu   ? activate<kSilu>(glu, gate)
                           : glu.activation == kGelu ? activate<kGelu>(glu, gate)
                                                     : activate<kGeluTanh>(glu, gate);
  const Floats up = widen<kDtype>(pairs.second);
  return to_chunk<kDtype>(glu.modified ? glu_product<true>(glu, activated, up, splat(source.weight(row)))
                                       : glu_product<false>(glu, activated, up, splat(1)));
}

template <Dtype kDtype>
GQ_DEVICE GluGradients gradients_of(const Source& source, int64_t row, const Chunk<kDtype>& grads,
                                    const Pairs<kDtype>& stored) {
  using enum Activation;
  const Glu& glu = source.glu;
  const Pairs<kDtype> pairs = split(source, stored);
  const Floats capped = capped_gates<kDtype>(glu, pairs.first);
  const Tangent tangent = glu.activation == kSilu   ? tangent_on<kSilu>(curve_at<kSilu>(glu, capped))
                          : glu.activation == kGelu ? tangent_on<kGelu>(curve_at<kGelu>(glu, capped))
                                                    : tangent_on<kGeluTanh>(curve_at<kGeluTanh>(glu, capped));
  const Floats grad = widen<kDtype>(grads);
  const Floats gate = widen<kDtype>(pairs.first);
  const Floats up = widen<kDtype>(pairs.second);
  return glu.modified ? glu_gradients<true>(glu, tangent, grad, gate, up, splat(source.weight(row)))
                      : glu_gradients<false>(glu, tangent, grad, gate, up, splat(1));
}

// The gradients, each in the place of the value that it belongs to.
template <Dtype kDtype>
GQ_DEVICE Pairs<kDtype> backward(const Source& source, int64_t row, const Chunk<kDtype>& grad,
                                 const Pairs<kDtype>& stored) {
  const GluGradients gradients = gradients_of(source, row, grad, stored);
  return as_stored<kDtype>(source, {to_chunk<kDtype>(gradients.gate), to_chunk<kDtype>(gradients.up)});
}

}  // namespace gatequant::cuda
