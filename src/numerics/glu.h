// The settings of a gated activation.
#pragma once

#include <cmath>

#include "numerics/choices.h"

namespace gatequant {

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
