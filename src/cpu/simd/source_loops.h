// The first stage: load, and activate.
#pragma once

#include "cpu/simd/convert.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

template <Dtype kDtype, Order kOrder = Order::kInTurn>
HWY_INLINE Float read(Stream stream, int64_t col) {
  prefetch(stream.later + col * byte_size(kDtype), kBatch * byte_size(kDtype));
  return load<kDtype, kOrder>(stream.now, col);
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

// The loops copy their arguments, or the compiler would read them again after every store.

template <Dtype kDtype>
void input_keys(const Glu& /*glu*/, const Operands& operands, int64_t count, const KeyRows& keys) {
  const uint8_t* in = operands.gate.now;
  const KeyRow row = keys.values;
  for (int64_t start = 0; start < count; start += kBatch) {
    const int64_t col = lesser(start, count - kBatch);
    if constexpr (kDtype == Dtype::kBfloat16) {
      GQ_FOR_EACH(i, 2) {
        const int64_t at = col + i * kFloats;
        hn::StoreU(hn::LoadU(du16, reinterpret_cast<const uint16_t*>(in) + at), du16, row.keys + at);
      }
    } else {
      store_keys<kDtype, false>(load<kDtype>(in, col), row, col);
    }
  }
}

// Calls finish(activated, col) for each batch of gates.
template <Dtype kDtype, Order kOrder, Activation kActivation, bool kModified, class Finish>
HWY_INLINE void for_each_activated(const Glu glu, Stream gate, int64_t count, Finish finish) {
  run_pipelined(
      count,
      [&](int64_t col)
          GQ_STEP { return glu_curve<kActivation, kModified>(glu, read<kDtype, kOrder>(gate, col)); },
      [](const Curve& curve) GQ_STEP { return value_on<kActivation>(curve); }, finish);
}

template <Dtype kDtype, Activation kActivation, bool kModified>
void glu_keys(const Glu& settings, const Operands& operands, int64_t count, const KeyRows& keys) {
  constexpr Order kOrder = kKeyOrder<kDtype>;
  for_each_activated<kDtype, kOrder, kActivation, kModified>(
      settings, operands.gate, count,
      [glu = settings, in = operands, row = keys.values](const Float& activated, int64_t col) GQ_STEP {
        const Float up = load<kDtype, kOrder>(in.up.now, col);
        store_keys<kDtype, true>(glu_product<kModified>(glu, activated, up, splat(in.weight)), row, col);
      });
}

template <Dtype kDtype, Activation kActivation, bool kModified>
void gradient_keys(const Glu& settings, const Operands& operands, int64_t count, const KeyRows& keys) {
  constexpr Order kOrder = kKeyOrder<kDtype>;
  const Glu glu = settings;
  const Operands in = operands;
  const KeyRows out = keys;
  run_pipelined(
      count,
      [&](int64_t col)
          GQ_STEP { return glu_curve<kActivation, kModified>(glu, read<kDtype, kOrder>(in.gate, col)); },
      [](const Curve& curve) GQ_STEP { return tangent_on<kActivation>(curve); },
      [&](const Tangent& tangent, int64_t col) GQ_STEP {
        const GluGradients gradients = glu_gradients<kModified>(
            glu, tangent, read<kDtype, kOrder>(in.grad, col), load<kDtype, kOrder>(in.gate.now, col),
            load<kDtype, kOrder>(in.up.now, col), splat(in.weight));
        store_keys<kDtype, true>(gradients.gate, out.values, col);
        store_keys<kDtype, true>(gradients.up, out.up_gradient, col);
        if (kModified && out.weight_terms != nullptr) store<kOrder>(gradients.weight, out.weight_terms + col);
      });
}

template <Dtype kDtype, Activation kActivation, bool kModified>
void glu_values(const Glu& settings, const Operands& operands, int64_t count, const float* factors,
                float* values) {
  for_each_activated<kDtype, Order::kInTurn, kActivation, kModified>(
      settings, operands.gate, count,
      [=, glu = settings, in = operands](const Float& activated, int64_t col) GQ_STEP {
        Float v = rounded<kDtype>(
            glu_product<kModified>(glu, activated, load<kDtype>(in.up.now, col), splat(in.weight)));
        if (factors != nullptr) v = v * load<Dtype::kFloat32>(factors, col);
        store(v, values + col);
      });
}

template <Dtype kDtype, Activation kActivation, bool kClamp>
void gate_gelu(const Glu& glu, const Operands& operands, int64_t count, const Int8Row& out) {
  for_each_activated<kDtype, Order::kInTurn, kActivation, false>(
      glu, operands.gate, count, [up = operands.up, row = out](const Float& gelu, int64_t col) GQ_STEP {
        Float v = rounded<kDtype>(rounded<kDtype>(gelu) * read<kDtype>(up, col));
        if constexpr (kClamp) v = clamp(v, row.clamp);
        put(to_int8(v * load<Dtype::kFloat32>(row.scale, col)), du8, row.out + col, row.stream);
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

inline KeysLoop keys_loop(const Source& source) {
  return with_source(source, [&](auto dtype, auto activation, auto modified) -> KeysLoop {
    if (source.stage == Stage::kIdentity) return input_keys<dtype()>;
    if (source.stage == Stage::kGlu) return glu_keys<dtype(), activation(), modified()>;
    return gradient_keys<dtype(), activation(), modified()>;
  });
}

inline ValuesLoop values_loop(const Source& source) {
  return with_source(source, [](auto dtype, auto activation, auto modified) -> ValuesLoop {
    return glu_values<dtype(), activation(), modified()>;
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
