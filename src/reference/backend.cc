#include "reference/backend.h"

#include <algorithm>
#include <array>

#include "numerics/row_sum.h"
#include "ops/layout.h"
#include "reference/values.h"

namespace gatequant::reference {
namespace {

void zero_lines(OutLines lines, int64_t count, int64_t bytes) {
  for (int64_t i = 0; i < count && bytes > 0; ++i) std::fill_n(lines.line(i), bytes, 0);
}

// All of a side is zeroed first, so what padding is needs no thought here.
void zero_side(const MxGeometry& g, Axes axis, const MxSide<uint8_t>& side) {
  const int packed = values_per_byte(g.format);
  if (axis == Axes::kCol && g.layout == Layout::kGemm) {
    zero_lines(side.data, g.cols, g.padded_rows / packed);
  } else {
    zero_lines(side.data, g.rows, g.cols / packed);
  }
  std::fill_n(side.scales, side.scale_bytes, 0);
}

// The block of up to 32 values that starts at (row, col) and runs along `axis`.
void quantize_block(const MxPlan& plan, Axes axis, const GroupSpan& span, int64_t row, int64_t col) {
  const MxGeometry& g = plan.geometry;
  const MxSide<uint8_t>& side = axis == Axes::kRow ? plan.row : plan.col;
  const int64_t down = axis == Axes::kCol ? 1 : 0;
  const int64_t across = 1 - down;
  const int64_t length = std::min<int64_t>(kBlock, axis == Axes::kRow ? g.cols - col : span.end - row);

  std::array<float, kBlock> values{};
  uint32_t amax = 0;
  for (int64_t i = 0; i < length; ++i) {
    values[i] = value_at(plan.source, row + i * down, col + i * across);
    amax = std::max(amax, magnitude_bits(values[i]));
  }
  const FormatTraits format = traits(g.format);
  const uint8_t scale = scale_byte(amax, scale_carry(g.format, plan.rule), format.emax());
  side.scales[scale_offset(g, axis, span, row, col)] = scale;
  for (int64_t i = 0; i < length; ++i) {
    const CodePlace place = code_place(g, axis, span, row + i * down, col + i * across);
    const int64_t bit = place.index * format.bits;
    side.data.line(place.line)[bit / 8] |= encode_mx(g.format, plan.rounding, values[i], scale) << bit % 8;
  }
}

void quantize_side(const MxPlan& plan, Axes axis, const MxSide<uint8_t>& side) {
  const MxGeometry& g = plan.geometry;
  if (!side.wanted || g.cols == 0) return;
  zero_side(g, axis, side);
  for_each_group(g.groups, [&](const GroupSpan& span) {
    for (int64_t row = span.start; row < span.end; row += axis == Axes::kCol ? kBlock : 1) {
      for (int64_t col = 0; col < g.cols; col += axis == Axes::kRow ? kBlock : 1) {
        quantize_block(plan, axis, span, row, col);
      }
    }
  });
}

float row_weight_gradient(const Source& source, int64_t row) {
  std::array<float, kSumLanes> partial{};
  for (int64_t pair = 0; pair < source.pairs(); ++pair) {
    partial[pair % kSumLanes] += gradients_at(source, row, pair).weight;
  }
  return fold_partial_sums(partial.data());
}

// The columns [first, end) of a row, under one scale.
float quantize_run(const GluQuantPlan& plan, int64_t row, int64_t first, int64_t end) {
  const auto smoothed = [&](int64_t col) {
    return value_at(plan.source, row, col) * (plan.smooth != nullptr ? plan.smooth[col] : 1.0F);
  };
  uint32_t amax = 0;
  for (int64_t col = first; col < end; ++col) amax = std::max(amax, magnitude_bits(smoothed(col)));
  const float scale = float_scale(plan.format, amax);
  for (int64_t col = first; col < end; ++col) {
    plan.data.line(row)[col] = encode_scaled(plan.format, smoothed(col), scale);
  }
  return scale;
}

void store(Dtype dtype, OutLines matrix, int64_t row, int64_t col, float value) {
  uint8_t* at = matrix.line(row) + col * byte_size(dtype);
  if (dtype == Dtype::kFloat32) {
    *reinterpret_cast<float*>(at) = value;
  } else {
    *reinterpret_cast<uint16_t*>(at) = narrow(dtype, value);
  }
}

class Reference final : public Backend {
 public:
  Failure run(const MxPlan& plan, const Execution& /*execution*/) const override {
    quantize_side(plan, Axes::kRow, plan.row);
    quantize_side(plan, Axes::kCol, plan.col);
    const GroupSpan last = for_each_group(plan.geometry.groups, [&](const GroupSpan& span) {
      if (plan.padded_ends != nullptr) plan.padded_ends[span.index] = static_cast<int32_t>(span.padded_end());
    });
    for (int64_t row = 0; plan.row_weight_grad != nullptr && row < plan.source.rows; ++row) {
      plan.row_weight_grad[row] = row < last.end ? row_weight_gradient(plan.source, row) : 0.0F;
    }
    return nullptr;
  }

  Failure run(const GateGeluPlan& plan, const Execution& /*execution*/) const override {
    const Source& s = plan.source;
    for (int64_t row = 0; row < s.rows && s.cols > 0; ++row) {
      for (int64_t col = 0; col < s.cols; ++col) {
        const float gelu = with_activation(s.glu.activation, [&](auto activation) {
          return scalar::activate<activation()>(s.glu, gate_at(s, row, col));
        });
        const float v = round_to(s.dtype, round_to(s.dtype, gelu) * up_at(s, row, col));
        plan.out.line(row)[col] =
            static_cast<uint8_t>(encode_int8(scalar::clamp(v, plan.clamp) * plan.scale[col]));
      }
    }
    return nullptr;
  }

  Failure run(const GluQuantPlan& plan, const Execution& /*execution*/) const override {
    const int64_t cols = plan.source.cols;
    const int64_t width = plan.blocked ? kWideBlock : cols;
    const int64_t per_row = plan.scales_per_row();
    for (int64_t i = 0; i < plan.source.rows * per_row; ++i) {
      const int64_t first = i % per_row * width;
      plan.scales[i] = quantize_run(plan, i / per_row, first, std::min(first + width, cols));
    }
    return nullptr;
  }

  Failure run(const DequantizePlan& plan, const Execution& /*execution*/) const override {
    const MxGeometry& g = plan.geometry;
    if (g.cols == 0) return nullptr;
    zero_lines(plan.out, g.rows, g.cols * byte_size(plan.dtype));
    for_each_group(g.groups, [&](const GroupSpan& span) {
      for (int64_t row = span.start; row < span.end; ++row) {
        for (int64_t col = 0; col < g.cols; ++col) {
          const CodePlace place = code_place(g, plan.axis, span, row, col);
          const int64_t bit = place.index * traits(g.format).bits;
          const auto code = static_cast<uint8_t>(plan.side.data.line(place.line)[bit / 8] >> bit % 8);
          const uint8_t scale = plan.side.scales[scale_offset(g, plan.axis, span, row, col)];
          store(plan.dtype, plan.out, row, col, decode_mx(g.format, code, scale));
        }
      }
    });
    return nullptr;
  }
};

}  // namespace

const Backend& backend() {
  static const Reference reference;
  return reference;
}

}  // namespace gatequant::reference
