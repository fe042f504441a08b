// The operators as NumPy and torch both see them.
#pragma once

#include <vector>

#include "common/host.h"
#include "ops/presets.h"

namespace gatequant::bindings {

// All that any call's arguments can set. None leaves the default.
struct Options {
  const gq_tensor* x = nullptr;
  const gq_tensor* grad = nullptr;
  const gq_tensor* scale = nullptr;
  gq_gate_gelu_options gate_gelu = gq_gate_gelu_defaults();
  gq_dual_axis_options dual_axis = gq_dual_axis_defaults();
  gq_glu_options glu = gq_glu_defaults();
  gq_mx_options mx = gq_mx_defaults();
  gq_glu_quant_options row = gq_glu_quant_defaults();
  std::optional<int64_t> seed_value;
  gq_tensor seed{};  // a view of it
  // For mx_dequantize alone.
  const gq_tensor* data = nullptr;
  const gq_tensor* scales = nullptr;
  gq_tensor values{};
};

// An array's kind says how it becomes a tensor. One that does not lie so in memory is copied.
enum class Kind : uint8_t {
  kFlag,
  kInteger,
  kSize,
  kReal,
  kText,
  kDense,       // the first of the arrays
  kFlat,        // all dimensions as one
  kRows,        // with any row stride
  kFoldedRows,  // the same, with leading dimensions as rows
};

struct Word {
  std::string_view text;
  int32_t number;
};

// One argument: it gives the schema its entry, and says which option the value goes to.
struct Field {
  using Place =
      std::variant<const gq_tensor**, bool*, int32_t*, int64_t*, std::optional<int64_t>*, float*, double*>;

  Kind kind;
  const char* name;
  std::string_view preset;  // the default, as Python source, or empty for none
  Place (*place)(Options& options);
  std::vector<Word> words{};
  bool appended = false;  // to the schema, since saved programs pass 0.1.0's arguments by position

  bool is_array() const { return kind >= Kind::kDense; }
  bool takes_none() const { return preset == "None"; }
  int32_t number_for(std::string_view text) const;
  // `tensor` stands for the value if that is an array, and need not be filled in yet.
  void set(Options& options, const Value& value, const gq_tensor* tensor) const;
};

struct Operator {
  const char* name;
  std::vector<Field> fields;
  std::string_view returns;  // in torch's schema language
  Request (*preset)(Options& options);

  // `arguments` has values for the first fields. The others, and None, give the defaults.
  void run(Host& host, std::span<const Value> arguments, Out out) const;
};

inline constexpr size_t kOperatorCount = 9;

const std::array<Operator, kOperatorCount>& operators();

}  // namespace gatequant::bindings
