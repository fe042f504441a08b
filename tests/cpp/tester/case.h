// One call, with all that is needed to make its inputs again.
#pragma once

#include <array>
#include <iosfwd>
#include <span>
#include <vector>

#include "numerics/choices.h"
#include "tester/guarded_buffer.h"

namespace gatequant::test {

#define GQ_TEST_CALLS(X)                               \
  X(Mx, 0, kMx, "Mx")                                  \
  X(GluMx, 1, kGluMx, "GluMx")                         \
  X(GluBackwardMx, 2, kGluBackwardMx, "GluBackwardMx") \
  X(GateGelu, 3, kGateGelu, "GateGelu")                \
  X(GluQuant, 4, kGluQuant, "GluQuant")                \
  X(Dequantize, 5, kDequantize, "Dequantize")          \
  X(Quant, 6, kQuant, "Quant") X(FakeQuant, 7, kFakeQuant, "FakeQuant")
GQ_DEFINE_CHOICES(CallKind, GQ_TEST_CALLS)

// Every choice of an enum, as the C interface takes it.
template <class Enum>
constexpr auto numbers_of() {
  std::array<int32_t, kChoices<Enum>.size()> numbers{};
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<int32_t>(kChoices<Enum>[i].value);
  return numbers;
}

enum class Data : uint8_t {
  kNormal,
  kWide,        // 40 binades, and rows that are zero or tiny
  kTies,        // on and beside the formats' midpoints
  kTiny,        // around the smallest normal value
  kHuge,        // around the largest
  kSpecial,     // normal, with a few NaNs, infinities, zeros and subnormals
  kBits,        // any finite bit pattern
  kEveryValue,  // last, and not drawn at random: the 65,536 patterns of the top 16 bits, in order
};

inline gq_mx_options short_groups_allowed() {
  gq_mx_options mx = gq_mx_defaults();
  mx.allow_unused_rows = true;
  return mx;
}

struct Case {
  CallKind call = CallKind::kGluMx;
  gq_dtype dtype = GQ_BFLOAT16;
  int64_t rows = 64;
  int64_t cols = 128;  // N: half of a gated x's width
  Data data = Data::kNormal;
  uint64_t seed = 0;

  // The tester fills in the tensors that these point to.
  gq_glu_options glu = gq_glu_defaults();
  gq_mx_options mx = short_groups_allowed();
  gq_gate_gelu_options gate_gelu = gq_gate_gelu_defaults();
  gq_glu_quant_options glu_quant = gq_glu_quant_defaults();
  std::vector<int64_t> group_ends{};  // NOLINT(readability-redundant-member-init): lets designators skip it
  gq_dtype ends_dtype = GQ_INT64;
  bool row_weight = false;
  bool smooth = false;
  bool given_amax = false;
  bool as_pair = false;  // gate and up in tensors of their own; needs a left gate

  int64_t extra_pitch = 0;  // elements between the lines of every matrix
  Guard guard = Guard::kAfter;
  int32_t max_workers = 0;
};

std::ostream& operator<<(std::ostream& out, const Case& c);

// A valid case with the default options.
Case sized(CallKind call, int64_t rows, int64_t cols);

// Whether the library takes these options together.
bool goes_together(const Case& c);

// Draws the shape, data, groups and every option that `call` takes.
Case random_case(CallKind call, uint64_t seed, int64_t max_rows, int64_t max_cols);

// Fills a matrix in CPU memory. Gates get values that let the up half's pattern through.
void fill_values(const Case& c, const gq_tensor& matrix, bool gated, uint64_t seed);
void fill_factors(Data data, std::span<float> factors, uint64_t seed);
// Mostly near what would be measured, but also far from it, or refused.
void fill_amaxes(std::span<float> amaxes, uint64_t seed);
void fill_bytes(std::span<uint8_t> bytes, uint64_t seed);

}  // namespace gatequant::test
