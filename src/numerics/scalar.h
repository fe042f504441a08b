// The activation recipes on single floats, for the reference and for CUDA.
#pragma once

#include <cmath>

#include "numerics/glu.h"

namespace gatequant::scalar {

using Float = float;

GQ_HD float splat(float value) { return value; }
GQ_HD float fused(float a, float b, float c) { return fmaf(a, b, c); }
GQ_HD float magnitude(float a) { return fabsf(a); }
GQ_HD float clamp_magnitude(float a, float bound) { return fminf(fmaxf(a, -bound), bound); }
GQ_HD float if_less(float a, float b, float yes, float no) { return a < b ? yes : no; }
GQ_HD float least(float a, float b) { return a < b ? a : b; }
GQ_HD float most(float a, float b) { return a > b ? a : b; }
GQ_HD float bits_to_exponent(float a) { return bit_cast<float>(bit_cast<uint32_t>(a) << 23); }

#define GQ_RECIPE GQ_HD
#include "numerics/recipes.inc"
#undef GQ_RECIPE

}  // namespace gatequant::scalar
