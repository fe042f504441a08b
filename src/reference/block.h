// One block: its scale, and its values' codes.
#pragma once

#include <algorithm>
#include <array>

#include "reference/values.h"

namespace gatequant::reference {

// A code's value. `scale` is the block's, as a float.
inline float value_of(const Scheme& scheme, uint32_t code, float scale, float global_scale, Dtype dtype) {
  const float element = decode(traits(scheme.element), code);
  return scheme.scale == ScaleKind::kTwoLevel ? dequantized(element * scale, global_scale, dtype)
                                              : dequantized(element, scale, dtype);
}

class Block {
 public:
  // The `rows` by `cols` values from (row, col).
  Block(const Plan& plan, const Side& side, const GroupSpan& span, int64_t row, int64_t col, int64_t rows,
        int64_t cols)
      : plan_(plan),
        scheme_(plan.scheme),
        side_(side),
        span_(span),
        row_(row),
        col_(col),
        rows_(rows),
        cols_(cols) {
    if (side.amax != nullptr) global_ = global_scale_for(scheme_, side.amax[amax_index(plan, span, row)]);
    for (int64_t i = 0; i < std::min<int64_t>(rows * cols, kKept); ++i)
      kept_[i] = compute(i / cols, i % cols);
  }

  void quantize() const {
    const float scale = scheme_.rule == ScaleRule::kSearch ? search(first_scale()) : first_scale();
    for (int64_t r = 0; r < rows_; ++r) {
      for (int64_t c = 0; c < cols_; ++c) {
        const uint32_t code = code_of(r, c, scale);
        if (side_.as_values) {
          const Dtype dtype = plan_.source.dtype;
          // A format with no NaN has zeros under a NaN scale, and those too dequantize to NaNs.
          store(dtype, side_.data, row_ + r, col_ + c, value_of(scheme_, code, scale, global_.decode, dtype));
          continue;
        }
        if ((side_.axis == Axis::kRow ? c : r) == 0)
          store_scale(scale_offset(plan_, side_, span_, row_ + r, col_ + c), scale);
        const CodePlace place = code_place(side_, span_, row_ + r, col_ + c);
        const int64_t bit = place.index * traits(scheme_.element).bits;
        uint8_t* byte = side_.data.line(place.line) + bit / 8;
        for (uint32_t bits = code << bit % 8; bits != 0; bits >>= 8) *byte++ |= static_cast<uint8_t>(bits);
      }
    }
  }

 private:
  static constexpr int64_t kKept = 1024;

  float compute(int64_t r, int64_t c) const {
    return value_at(plan_.source, side_, span_, row_ + r, col_ + c);
  }
  float value(int64_t r, int64_t c) const {
    return r * cols_ + c < kKept ? kept_[r * cols_ + c] : compute(r, c);
  }

  uint32_t amax() const {
    uint32_t amax = 0;
    for (int64_t r = 0; r < rows_; ++r) {
      for (int64_t c = 0; c < cols_; ++c) amax = std::max(amax, magnitude_bits(value(r, c)));
    }
    return amax;
  }

  float first_scale() const {
    switch (scheme_.scale) {
      case ScaleKind::kPowerOfTwo:
        return bit_cast<float>(scale_bits(
            scale_byte(amax(), scale_carry(scheme_.element, scheme_.rule), traits(scheme_.element).emax())));
      case ScaleKind::kFloat:
        return scalar::float_scale(grid_for(scheme_.element), scheme_.rounds_scale_up,
                                   bit_cast<float>(amax()));
      case ScaleKind::kTwoLevel: return scalar::two_level_scale(global_, bit_cast<float>(amax()));
      case ScaleKind::kGiven: return 1;
    }
    __builtin_unreachable();
  }

  float search(float scale) const {
    if (std::isnan(scale)) return scale;
    const Grid grid = grid_for(scheme_.element);
    auto search = scalar::Search::around(scheme_.scale == ScaleKind::kTwoLevel, global_, scale);
    float least_error = INFINITY;
    for (int i = 0; i < search_candidates(scheme_.scale); ++i) {
      const scalar::Search::Candidate candidate = search.take(global_);
      float error = 0;
      for (int64_t c = 0; c < cols_; ++c) {
        float sum = scheme_.square ? 0 : error;
        for (int64_t r = 0; r < rows_; ++r) {
          sum = scalar::add_error(grid, scheme_.rounding, candidate, value(r, c), value(r, c) * search.unit,
                                  sum);
        }
        error = scheme_.square ? error + sum : sum;
      }
      if (least_error < error) continue;
      least_error = error;
      scale = candidate.scale;
    }
    return scale;
  }

  uint8_t code_of(int64_t r, int64_t c, float scale) const {
    const float v = value(r, c);
    if (scheme_.scale == ScaleKind::kPowerOfTwo && scheme_.rounding != Rounding::kStochastic) {
      return encode_mx(scheme_.element, scheme_.rounding, v,
                       static_cast<uint8_t>(bit_cast<uint32_t>(scale) >> 23));
    }
    float scaled = scheme_.scale == ScaleKind::kFloat
                       ? v / divisor(scale)
                       : scalar::scaled_by(scheme_.rounding, v, scalar::factor_for(global_, scale));
    if (scheme_.rounding == Rounding::kStochastic && !std::isnan(scaled)) {
      const int64_t col = plan_.random.first_col + col_ + c;
      const auto bytes = scalar::random_bytes(plan_.random.key(), plan_.random_side(side_.axis),
                                              plan_.random.first_row + row_ + r, col / 16);
      const auto random = static_cast<uint8_t>(bytes.word[col % 16 / 4] >> col % 4 * 8);
      scaled = scalar::snap(grid_for(scheme_.element), Rounding::kStochastic, scaled, random);
    }
    return encode_scaled(scheme_.element, scheme_.rounding, scaled);
  }

  void store_scale(int64_t at, float scale) const {
    switch (scheme_.scale) {
      case ScaleKind::kPowerOfTwo:
        side_.scales[at] = static_cast<uint8_t>(bit_cast<uint32_t>(scale) >> 23);
        break;
      case ScaleKind::kFloat: reinterpret_cast<float*>(side_.scales)[at] = scale; break;
      case ScaleKind::kTwoLevel:
        side_.scales[at] = encode_scaled(Element::kE4M3, Rounding::kRint, scale);
        break;
      case ScaleKind::kGiven: break;
    }
  }

  const Plan& plan_;
  const Scheme& scheme_;
  const Side& side_;
  const GroupSpan& span_;
  int64_t row_, col_, rows_, cols_;
  GlobalScale global_;
  std::array<float, kKept> kept_;  // the first values, which are costly to compute
};

}  // namespace gatequant::reference
