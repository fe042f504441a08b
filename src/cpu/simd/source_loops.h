// The first stage: load, and activate.
#pragma once

#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// The cache lines that `bytes` a column come to in a batch.
constexpr int lines_per_batch(int64_t bytes) {
  return static_cast<int>(ceil_div(kBatch * bytes, kCacheLine));
}

template <Dtype kDtype, bool kRound>
HWY_INLINE void store_keys(const Float& unrounded, const KeyRow& row, int64_t col) {
  const Float values = kRound && kDtype == Dtype::kFloat16 ? rounded<kDtype>(unrounded) : unrounded;
  GQ_FOR_EACH(i, 2) {
    const Halves halves = halves_of<kKeyOrder<kDtype>>(values.v[i], values.v[i + 1]);
    const Words keys = kDtype == Dtype::kBfloat16 ? nearest_bfloat16(halves) : sticky_keys(halves);
    hn::StoreU(keys, du16, row.keys + col + i * kFloats);
    if constexpr (kDtype == Dtype::kFloat32) {
      // A subnormal's bits, read as an integer, are its value times 2^149.
      const Floats first = hn::ConvertTo(df32, hn::BitCast(di32, hn::Abs(values.v[i])));
      const Floats second = hn::ConvertTo(df32, hn::BitCast(di32, hn::Abs(values.v[i + 1])));
      hn::StoreU(sticky_keys(halves_of<Order::kInTurn>(first, second)), du16, row.lifted + col + i * kFloats);
    }
  }
}

// The loops copy their arguments, which the compiler would otherwise read again after every store.

template <Dtype kDtype>
void input_keys(const Glu& /*glu*/, const Operands& operands, int64_t count, const KeyRow& keys,
                Prefetcher& ahead) {
  for_each_batch(
      count, ahead, [in = operands.gate, row = keys](int64_t col, Prefetcher& prefetcher) GQ_LOOP_BODY {
        prefetcher.fetch<lines_per_batch(byte_size(kDtype) / 2)>();
        if constexpr (kDtype == Dtype::kBfloat16) {
          GQ_FOR_EACH(i, 2) {
            const int64_t at = col + i * kFloats;
            hn::StoreU(hn::LoadU(du16, reinterpret_cast<const uint16_t*>(in) + at), du16, row.keys + at);
          }
        } else {
          store_keys<kDtype, false>(load<kDtype>(in, col), row, col);
        }
      });
}

template <Dtype kDtype, Activation kActivation, bool kModified, Result kResult>
void gated_keys(const Glu& settings, const Operands& operands, int64_t count, const KeyRow& keys,
                Prefetcher& ahead) {
  constexpr Order kOrder = kKeyOrder<kDtype>;
  for_each_batch(count, ahead,
                 [glu = settings, in = operands, row = keys](int64_t col, Prefetcher& prefetcher) GQ_LOOP_BODY {
                   prefetcher.fetch<lines_per_batch(byte_size(kDtype) * (kResult == Result::kGlu ? 1 : 2))>();
                   const Float gate = load<kDtype, kOrder>(in.gate, col);
                   const Float up = load<kDtype, kOrder>(in.up, col);
                   if constexpr (kResult == Result::kGlu) {
                     store_keys<kDtype, true>(
                         glu_forward<kActivation, kModified>(glu, gate, up, splat(in.weight)), row, col);
                   } else {
                     const GluGradients gradients = glu_backward<kActivation, kModified>(
                         glu, load<kDtype, kOrder>(in.grad, col), gate, up, splat(in.weight));
                     store_keys<kDtype, true>(
                         kResult == Result::kGateGradient ? gradients.gate : gradients.up, row, col);
                     if constexpr (kModified && kResult == Result::kUpGradient) {
                       if (row.weight_terms != nullptr)
                         store<kOrder>(gradients.weight, row.weight_terms + col);
                     }
                   }
                 });
}

template <Dtype kDtype, Activation kActivation, bool kModified>
void gated_values(const Glu& settings, const Operands& operands, int64_t count, const float* factors,
                  float* values, Prefetcher& ahead) {
  for_each_batch(count, ahead,
                 [=, glu = settings, in = operands](int64_t col, Prefetcher& prefetcher) GQ_LOOP_BODY {
                   prefetcher.fetch<lines_per_batch(byte_size(kDtype) * 3 / 2)>();
                   Float v = rounded<kDtype>(glu_forward<kActivation, kModified>(
                       glu, load<kDtype>(in.gate, col), load<kDtype>(in.up, col), splat(in.weight)));
                   if (factors != nullptr) v = v * load<Dtype::kFloat32>(factors, col);
                   store(v, values + col);
                 });
}

template <Dtype kDtype, Activation kActivation, bool kClamp>
void gate_gelu(const Glu& settings, const Operands& operands, int64_t count, const Int8Row& out,
               Prefetcher& ahead) {
  for_each_batch(
      count, ahead, [glu = settings, in = operands, row = out](int64_t col, Prefetcher& prefetcher) GQ_LOOP_BODY {
        prefetcher.fetch<lines_per_batch(byte_size(kDtype) * 2)>();
        const Float gelu = rounded<kDtype>(activate<kActivation>(glu, load<kDtype>(in.gate, col)));
        Float v = rounded<kDtype>(gelu * load<kDtype>(in.up, col));
        if constexpr (kClamp) v = clamp(v, row.clamp);
        v = v * load<Dtype::kFloat32>(row.scale, col);
        GQ_FOR_EACH(i, 4) {
          const Bytes codes = saturate_to_int8(round_for_int8(v.v[i]), round_for_int8(v.v[i + 1]),
                                               round_for_int8(v.v[i + 2]), round_for_int8(v.v[i + 3]));
          put(codes, du8, row.out + col + i * kFloats, row.stream);
        }
      });
}

// Calls body(dtype, activation, modified) with constants.
template <class Body>
auto with_source(const Source& source, Body body) {
  return with_dtype(source.dtype, [&](auto dtype) {
    return with_activation(source.glu.activation, [&](auto activation) {
      return source.glu.modified ? body(dtype, activation, constant<true>)
                                 : body(dtype, activation, constant<false>);
    });
  });
}

inline KeysLoop keys_loop(const Source& source, Result result) {
  return with_source(source, [&](auto dtype, auto activation, auto modified) -> KeysLoop {
    switch (result) {
      case Result::kInput: return input_keys<dtype()>;
      case Result::kGlu: return gated_keys<dtype(), activation(), modified(), Result::kGlu>;
      case Result::kGateGradient: return gated_keys<dtype(), activation(), modified(), Result::kGateGradient>;
      default: return gated_keys<dtype(), activation(), modified(), Result::kUpGradient>;
    }
  });
}

inline ValuesLoop values_loop(const Source& source) {
  return with_source(source, [](auto dtype, auto activation, auto modified) -> ValuesLoop {
    return gated_values<dtype(), activation(), modified()>;
  });
}

inline GateGeluLoop gate_gelu_loop(const GateGeluPlan& plan) {
  return with_source(plan.source, [&](auto dtype, auto activation, auto /*modified*/) -> GateGeluLoop {
    constexpr Activation kGelu =
        activation() == Activation::kGelu ? Activation::kGelu : Activation::kGeluTanh;
    return plan.clamp == INFINITY ? gate_gelu<dtype(), kGelu, false> : gate_gelu<dtype(), kGelu, true>;
  });
}

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
