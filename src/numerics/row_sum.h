// The order of the one sum in the library, a row weight's gradient. Float addition is not associative,
// so every back end follows it.
#pragma once

#include "numerics/scales.h"

namespace gatequant {

// Partial sum i starts at +0 and adds the terms of columns i, i + kSumLanes, ... in that order.
inline constexpr int kSumLanes = 256;

// Adds the upper half of the partial sums to the lower until one is left.
GQ_HD float fold_partial_sums(float* partial) {
  for (int half = kSumLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) partial[i] += partial[i + half];
  }
  return one_nan(partial[0]);
}

}  // namespace gatequant
