// The settings of a gated activation.
#pragma once

#include <cmath>

#include "gatequant/gatequant.h"
#include "numerics/portable.h"

namespace gatequant {

enum class Activation : uint8_t { kSilu = GQ_SILU, kGeluTanh = GQ_GELU_TANH, kGelu = GQ_GELU };

// Calls body(constant<activation>), to pick a template's instance at run time.
template <class Body>
auto with_activation(Activation activation, Body body) {
  if (activation == Activation::kSilu) return body(constant<Activation::kSilu>);
  if (activation == Activation::kGeluTanh) return body(constant<Activation::kGeluTanh>);
  return body(constant<Activation::kGelu>);
}

struct Glu {
  Activation activation;
  bool modified;  // whether limit or up_bias does anything, or rows have weights
  float alpha;
  float slope;  // sigmoid(alpha * gate) is 1 / (1 + 2^(slope * gate))
  float reach;  // the gate beyond which that power of two leaves float32
  float limit;
  float below_limit;  // the largest value that still has a gradient
  float up_bias;
};

inline Glu make_glu(Activation activation, float alpha = 1, float limit = INFINITY, float up_bias = 0,
                    bool weighted = false) {
  const auto slope = static_cast<float>(-1.4426950408889634 * alpha);
  return {.activation = activation,
          .modified = weighted || limit != INFINITY || up_bias != 0,
          .alpha = alpha,
          .slope = slope,
          .reach = -127.25F / slope,
          .limit = limit,
          .below_limit = limit == INFINITY ? limit : std::nextafter(limit, -INFINITY),
          // Adding -0 changes no value; adding +0 would turn -0 into +0.
          .up_bias = up_bias == 0 ? -0.0F : up_bias};
}

}  // namespace gatequant
