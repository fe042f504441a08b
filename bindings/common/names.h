// The words that stand for the C interface's constants.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "ops/error.h"

namespace gatequant::bindings {

struct Name {
  std::string_view word;
  int32_t value;
};

template <size_t kCount>
using Names = std::array<Name, kCount>;

inline constexpr Names<3> kActivations{{{"silu", GQ_SILU}, {"gelu_tanh", GQ_GELU_TANH}, {"gelu", GQ_GELU}}};
inline constexpr Names<2> kApproximations{{{"tanh", GQ_GELU_TANH}, {"none", GQ_GELU}}};
inline constexpr Names<3> kGates{
    {{"left", GQ_GATE_LEFT}, {"right", GQ_GATE_RIGHT}, {"interleaved", GQ_GATE_INTERLEAVED}}};
inline constexpr Names<4> kMxFormats{
    {{"e4m3", GQ_E4M3}, {"e5m2", GQ_E5M2}, {"e2m1", GQ_E2M1}, {"e1m2", GQ_E1M2}}};
inline constexpr Names<2> kRowFormats{{{"int8", GQ_INT8}, {"e4m3", GQ_E4M3}}};
inline constexpr Names<3> kAxes{{{"both", GQ_AXES_BOTH}, {"row", GQ_AXES_ROW}, {"col", GQ_AXES_COL}}};
inline constexpr Names<2> kSides{{{"row", GQ_AXES_ROW}, {"col", GQ_AXES_COL}}};
inline constexpr Names<4> kScaleRules{
    {{"rceil", GQ_SCALE_RCEIL}, {"floor", GQ_SCALE_FLOOR}, {"ceil", GQ_SCALE_CEIL}, {"even", GQ_SCALE_EVEN}}};
inline constexpr Names<3> kRoundings{
    {{"rint", GQ_ROUND_RINT}, {"floor", GQ_ROUND_FLOOR}, {"round", GQ_ROUND_AWAY}}};
inline constexpr Names<3> kLayouts{
    {{"plain", GQ_LAYOUT_PLAIN}, {"paired", GQ_LAYOUT_PAIRED}, {"gemm", GQ_LAYOUT_GEMM}}};
inline constexpr Names<3> kValueTypes{
    {{"float32", GQ_FLOAT32}, {"float16", GQ_FLOAT16}, {"bfloat16", GQ_BFLOAT16}}};

template <size_t kCount>
int32_t look_up(const char* argument, std::string_view word, const Names<kCount>& names,
                gq_status refusal = GQ_BAD_VALUE) {
  for (const Name& name : names) {
    if (name.word == word) return name.value;
  }
  std::string choices;
  for (const Name& name : names) {
    if (!choices.empty()) choices += &name == &names.back() ? " or " : ", ";
    choices += name.word;
  }
  fail(refusal, argument, " is \"", word, "\", but must be ", choices);
}

}  // namespace gatequant::bindings
