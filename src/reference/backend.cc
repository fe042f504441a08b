#include "reference/backend.h"

#include <algorithm>
#include <array>

#include "numerics/row_sum.h"
#include "reference/block.h"

namespace gatequant::reference {
namespace {

void zero_lines(OutLines lines, int64_t count, int64_t bytes) {
  for (int64_t i = 0; i < count && bytes > 0; ++i) std::fill_n(lines.line(i), bytes, 0);
}

// Each amax is the largest finite magnitude under it. A row past the last group has 0 for both.
void set_global_scales(const Plan& plan, const Side& side) {
  std::fill_n(side.amax, plan.amax_count, 0.0F);
  for_each_group(plan.groups, [&](const GroupSpan& span) {
    for (int64_t row = span.start; plan.given_amax == nullptr && plan.cols > 0 && row < end_row(side, span);
         ++row) {
      float& amax = side.amax[amax_index(plan, span, row)];
      for (int64_t col = 0; col < plan.cols; ++col) {
        const float size = std::fabs(value_at(plan.source, side, span, row, col));
        if (size > amax && size < INFINITY) amax = size;
      }
    }
  });
  const int64_t used =
      plan.amax_scope == AmaxScope::kRow ? plan.groups.end(plan.groups.count - 1) : plan.amax_count;
  for (int64_t i = 0; i < plan.amax_count; ++i) {
    if (plan.given_amax != nullptr && i < used) side.amax[i] = plan.given_amax[i];
    side.global_scale[i] = i < used ? global_scale_for(plan.scheme, side.amax[i]).decode : 0;
  }
}

void quantize_side(const Plan& plan, const Side& side) {
  if (!side.wanted) return;
  // All of a side is zeroed first, so what padding is needs no thought here.
  zero_lines(side.data, side.lines, side.line_bytes);
  std::fill_n(side.scales, side.scale_bytes, 0);
  if (plan.scheme.scale == ScaleKind::kTwoLevel) set_global_scales(plan, side);
  if (plan.cols == 0) return;
  const int64_t length = plan.scheme.block == kWholeRow ? plan.cols : plan.scheme.block;
  const int64_t height = side.axis == Axis::kCol || plan.scheme.square ? length : 1;
  const int64_t width = side.axis == Axis::kRow || plan.scheme.square ? length : 1;
  for_each_group(plan.groups, [&](const GroupSpan& span) {
    const int64_t end = end_row(side, span);
    for (int64_t row = span.start; row < end; row += height) {
      for (int64_t col = 0; col < plan.cols; col += width) {
        Block(plan, side, span, row, col, std::min(height, end - row), std::min(width, plan.cols - col))
            .quantize();
      }
    }
  });
}

float stored_scale(const DequantizePlan& plan, int64_t at) {
  const uint8_t* scales = plan.side.scales;
  switch (plan.scheme.scale) {
    case ScaleKind::kPowerOfTwo: return bit_cast<float>(scale_bits(scales[at]));
    case ScaleKind::kFloat: return reinterpret_cast<const float*>(scales)[at];
    case ScaleKind::kTwoLevel: return decode(traits(Element::kE4M3), scales[at]);
    case ScaleKind::kGiven: return 1;
  }
  __builtin_unreachable();
}

float stored_value(const DequantizePlan& plan, const GroupSpan& span, int64_t row, int64_t col, Dtype dtype) {
  const Side& side = plan.side;
  const int bits = traits(plan.scheme.element).bits;
  const CodePlace place = code_place(side, span, row, col);
  const int64_t bit = place.index * bits;
  const uint8_t* byte = side.data.line(place.line) + bit / 8;
  const uint32_t code = (byte[0] | (bit % 8 + bits > 8 ? byte[1] << 8 : 0)) >> bit % 8;
  const float global_scale =
      side.global_scale != nullptr ? side.global_scale[amax_index(plan, span, row)] : 1;
  return value_of(plan.scheme, code, stored_scale(plan, scale_offset(plan, side, span, row, col)),
                  global_scale, dtype);
}

float restored_value(const DequantizePlan& plan, const GroupSpan& span, int64_t row, int64_t col) {
  if (!plan.side.hadamard) return stored_value(plan, span, row, col, plan.dtype);
  const int64_t place = (row - span.start) % kHadamardRows;
  float rows[kHadamardRows];
  for (int64_t i = 0; i < kHadamardRows; ++i)
    rows[i] = stored_value(plan, span, row - place + i, col, Dtype::kFloat32);
  scalar::hadamard<true>(rows);
  return one_nan(scalar::clamp(rows[place], largest(traits(plan.dtype))));
}

float row_weight_gradient(const Source& source, int64_t row) {
  std::array<float, kSumLanes> partial{};
  for (int64_t pair = 0; pair < source.pairs; ++pair) {
    partial[pair % kSumLanes] += gradients_at(source, row, pair).weight;
  }
  return fold_partial_sums(partial.data());
}

class Reference final : public Backend {
 public:
  Failure run(const Plan& plan, const Execution& /*execution*/) const override {
    quantize_side(plan, plan.row);
    quantize_side(plan, plan.col);
    const GroupSpan last = for_each_group(plan.groups, [&](const GroupSpan& span) {
      if (plan.padded_ends != nullptr)
        plan.padded_ends[span.index] = static_cast<int32_t>(span.after.col_data);
    });
    for (int64_t row = 0; plan.row_weight_grad != nullptr && row < plan.rows; ++row) {
      plan.row_weight_grad[row] = row < last.end ? row_weight_gradient(plan.source, row) : 0.0F;
    }
    return nullptr;
  }

  Failure run(const DequantizePlan& plan, const Execution& /*execution*/) const override {
    if (plan.cols == 0) return nullptr;
    zero_lines(plan.out, plan.rows, plan.cols * byte_size(plan.dtype));
    for_each_group(plan.groups, [&](const GroupSpan& span) {
      for (int64_t row = span.start; row < span.end; ++row) {
        for (int64_t col = 0; col < plan.cols; ++col) {
          store(plan.dtype, plan.out, row, col, restored_value(plan, span, row, col));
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
