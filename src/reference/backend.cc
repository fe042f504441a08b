#include "reference/backend.h"

#include <algorithm>
#include <array>

#include "numerics/row_sum.h"
#include "plan/layout.h"
#include "reference/values.h"

namespace gatequant::reference {
namespace {

void zero_lines(OutLines lines, int64_t count, int64_t bytes) {
  for (int64_t i = 0; i < count && bytes > 0; ++i) std::fill_n(lines.line(i), bytes, 0);
}

// The block of `length` values that starts at (row, col).
void quantize_block(const Plan& plan, const Side& side, const GroupSpan& span, int64_t row, int64_t col,
                    int64_t length) {
  const Scheme& scheme = plan.scheme;
  const int64_t down = side.axis == Axis::kCol ? 1 : 0;
  const auto compute = [&](int64_t i) { return value_at(plan.source, row + i * down, col + i * (1 - down)); };
  std::array<float, kFloatBlock> first_values{};
  for (int64_t i = 0; i < std::min<int64_t>(length, kFloatBlock); ++i) first_values[i] = compute(i);
  const auto value = [&](int64_t i) { return i < kFloatBlock ? first_values[i] : compute(i); };
  const auto write_codes = [&](auto code_of) {
    for (int64_t i = 0; i < length; ++i) {
      const CodePlace place = code_place(side, span, row + i * down, col + i * (1 - down));
      const int64_t bit = place.index * traits(scheme.element).bits;
      side.data.line(place.line)[bit / 8] |= code_of(value(i)) << bit % 8;
    }
  };
  uint32_t amax = 0;
  for (int64_t i = 0; scheme.scale != ScaleKind::kGiven && i < length; ++i)
    amax = std::max(amax, magnitude_bits(value(i)));
  const int64_t at = scale_offset(plan, side, span, row, col);
  switch (scheme.scale) {
    case ScaleKind::kPowerOfTwo: {
      const uint8_t scale = side.scales[at] =
          scale_byte(amax, scale_carry(scheme.element, scheme.rule), traits(scheme.element).emax());
      return write_codes([&](float v) { return encode_mx(scheme.element, scheme.rounding, v, scale); });
    }
    case ScaleKind::kFloat: {
      const float scale = reinterpret_cast<float*>(side.scales)[at] = float_scale(scheme.element, amax);
      return write_codes([&](float v) { return encode_scaled(scheme.element, v, scale); });
    }
    case ScaleKind::kGiven: return write_codes([&](float v) { return encode_scaled(scheme.element, v, 1); });
  }
}

void quantize_side(const Plan& plan, const Side& side) {
  if (!side.wanted) return;
  // All of a side is zeroed first, so what padding is needs no thought here.
  zero_lines(side.data, side.lines, side.line_bytes);
  std::fill_n(side.scales, side.scale_bytes, 0);
  if (plan.cols == 0) return;
  const bool by_row = side.axis == Axis::kRow;
  const int64_t block = plan.scheme.block == kWholeRow ? plan.cols : plan.scheme.block;
  for_each_group(plan.groups, [&](const GroupSpan& span) {
    for (int64_t row = span.start; row < span.end; row += by_row ? 1 : block) {
      for (int64_t col = 0; col < plan.cols; col += by_row ? block : 1) {
        quantize_block(plan, side, span, row, col,
                       std::min(block, by_row ? plan.cols - col : span.end - row));
      }
    }
  });
}

float row_weight_gradient(const Source& source, int64_t row) {
  std::array<float, kSumLanes> partial{};
  for (int64_t pair = 0; pair < source.pairs; ++pair) {
    partial[pair % kSumLanes] += gradients_at(source, row, pair).weight;
  }
  return fold_partial_sums(partial.data());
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
    const FormatTraits format = traits(plan.scheme.element);
    zero_lines(plan.out, plan.rows, plan.cols * byte_size(plan.dtype));
    for_each_group(plan.groups, [&](const GroupSpan& span) {
      for (int64_t row = span.start; row < span.end; ++row) {
        for (int64_t col = 0; col < plan.cols; ++col) {
          const CodePlace place = code_place(plan.side, span, row, col);
          const int64_t bit = place.index * format.bits;
          const float element = decode(format, plan.side.data.line(place.line)[bit / 8] >> bit % 8);
          const uint8_t scale = plan.side.scales[scale_offset(plan, plan.side, span, row, col)];
          store(plan.dtype, plan.out, row, col,
                dequantized(element, bit_cast<float>(scale_bits(scale)), plan.dtype));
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
