// One call, with all that is needed to make its inputs again.
#pragma once

#include <array>
#include <iosfwd>
#include <span>
#include <vector>

#include "gatequant/gatequant.h"
#include "tester/guarded_buffer.h"

namespace gatequant::test {

enum class Call : uint8_t { kMx, kGluMx, kGluBackwardMx, kGateGelu, kGluQuant, kDequantize };

inline constexpr std::array kLayouts = {GQ_LAYOUT_PLAIN, GQ_LAYOUT_PAIRED, GQ_LAYOUT_GEMM};
inline constexpr std::array kCalls = {Call::kMx,       Call::kGluMx,    Call::kGluBackwardMx,
                                      Call::kGateGelu, Call::kGluQuant, Call::kDequantize};

enum class Data : uint8_t {
  kNormal,
  kWide,        // 40 binades, and rows that are zero or tiny
  kTies,        // on and beside the formats' midpoints
  kTiny,        // around the smallest normal value
  kHuge,        // around the largest
  kSpecial,     // normal, with a few NaNs, infinities, zeros and subnormals
  kBits,        // any finite bit pattern
  kEveryValue,  // the 65,536 patterns of the top 16 bits, in order
};

struct Case {
  Call call = Call::kGluMx;
  gq_dtype dtype = GQ_BFLOAT16;
  int64_t rows = 64;
  int64_t cols = 128;  // N: half of a gated x's width
  Data data = Data::kNormal;
  uint64_t seed = 0;

  // The tester fills in the tensors that these point to.
  gq_glu_options glu = gq_glu_defaults();
  gq_mx_options mx = gq_mx_defaults();
  gq_gate_gelu_options gate_gelu = gq_gate_gelu_defaults();
  gq_glu_quant_options glu_quant = gq_glu_quant_defaults();
  std::vector<int64_t> group_ends{};  // NOLINT(readability-redundant-member-init): lets designators skip it
  gq_dtype ends_dtype = GQ_INT64;
  bool row_weight = false;
  bool smooth = false;

  int64_t extra_pitch = 0;  // elements between the lines of every matrix
  Guard guard = Guard::kAfter;
  int32_t max_workers = 0;
};

std::ostream& operator<<(std::ostream& out, const Case& c);

// A valid case with the default options.
Case sized(Call call, int64_t rows, int64_t cols);

// Draws the shape, data, groups and every option that `call` takes.
Case random_case(Call call, uint64_t seed, int64_t max_rows, int64_t max_cols);

// Fills a matrix in CPU memory. Gates get values that let the up half's pattern through.
void fill_values(const Case& c, const gq_tensor& matrix, bool gated, uint64_t seed);
void fill_factors(Data data, std::span<float> factors, uint64_t seed);
void fill_bytes(std::span<uint8_t> bytes, uint64_t seed);

}  // namespace gatequant::test
