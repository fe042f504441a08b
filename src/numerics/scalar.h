// The recipes on single floats, for the reference and for CUDA.
#pragma once

#include <cmath>

#include "numerics/glu.h"
#include "numerics/scales.h"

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
GQ_HD float binade(float a) { return bit_cast<float>(bit_cast<uint32_t>(a) & kInfinityBits); }
GQ_HD float with_sign(float a, float b) { return copysignf(a, b); }

using Lanes = float;
GQ_HD float lanes_of(float value) { return value; }
GQ_HD float clamp_finite(float a, float bound) { return fabsf(a) < INFINITY ? clamp_magnitude(a, bound) : a; }

using Word = uint64_t;
GQ_HD Word word_of(uint32_t value) { return value; }
GQ_HD Word product(Word a, uint32_t b) { return Word{static_cast<uint32_t>(a)} * b; }
GQ_HD Word high_half(Word a) { return a >> 32; }

#define GQ_RECIPE GQ_HD
#include "numerics/block_recipes.inc"
#include "numerics/hadamard.inc"
#include "numerics/philox.inc"
#include "numerics/recipes.inc"
#undef GQ_RECIPE

}  // namespace gatequant::scalar
