#include "common/operators.h"

#include <algorithm>

#include "ops/error.h"

namespace gatequant::bindings {
namespace {

using enum Kind;
using Fields = std::vector<Field>;

#define GQ_AT(member) [](Options& options) -> Field::Place { return &options.member; }

template <class Enum>
std::vector<Word> words_for() {
  std::vector<Word> words;
  words.reserve(kChoices<Enum>.size());
  for (const Choice<Enum>& choice : kChoices<Enum>)
    words.push_back({choice.word, static_cast<int32_t>(choice.value)});
  return words;
}

Field appended(Field field) {
  field.appended = true;
  return field;
}

Fields operator+(Fields first, const Fields& second) {
  first.insert(first.end(), second.begin(), second.end());
  std::ranges::stable_sort(first, {}, &Field::appended);
  return first;
}

// The library takes a seed as a tensor.
const gq_mx_options* seeded(Options& options) {
  if (options.seed_value) {
    require(options.mx.seed == nullptr, "seed", " is given twice: as a tensor, and as seed_value");
    options.mx.seed = &(options.seed = gq_vector(&*options.seed_value, GQ_INT64, 1));
  }
  return &options.mx;
}

std::array<Operator, kOperatorCount> make_operators() {
  const Fields v{{kFoldedRows, "v", "", GQ_AT(x)}};
  const Fields x{{kFoldedRows, "x", "", GQ_AT(x)}};
  const Fields grad{{kFoldedRows, "grad", "", GQ_AT(grad)}};
  const Field group_ends{kDense, "group_ends", "None", GQ_AT(mx.group_ends)};
  const Field fmt{kText, "fmt", "'e4m3'", GQ_AT(mx.fmt), words_for<Format>()};
  const Field layout{kText, "layout", "'plain'", GQ_AT(mx.layout), words_for<Layout>()};
  const Field unused_rows = appended({kFlag, "allow_unused_rows", "False", GQ_AT(mx.allow_unused_rows)});
  const Field axis{kText, "axis", "'row'", GQ_AT(mx.axes), {{"row", GQ_AXES_ROW}, {"col", GQ_AXES_COL}}};
  const Field scale_rule{kText, "scale_rule", "None", GQ_AT(mx.scale_rule), words_for<ScaleRule>()};
  const Field rounding{kText, "rounding", "'rint'", GQ_AT(mx.rounding), words_for<Rounding>()};
  const Fields blocks{
      appended({kFlag, "square", "False", GQ_AT(mx.square)}),
      appended({kFlag, "hadamard", "False", GQ_AT(mx.hadamard)}),
      appended({kText, "amax_scope", "'tensor'", GQ_AT(mx.amax_scope), words_for<AmaxScope>()}),
  };
  const Fields recipe = blocks + Fields{
                                     appended({kFlat, "amax", "None", GQ_AT(mx.amax)}),
                                     appended({kFlat, "seed", "None", GQ_AT(mx.seed)}),
                                     appended({kSize, "seed_value", "None", GQ_AT(seed_value)}),
                                     appended({kSize, "first_row", "0", GQ_AT(mx.first_row)}),
                                     appended({kSize, "first_col", "0", GQ_AT(mx.first_col)}),
                                 };
  const Fields global_scale{appended({kFlat, "global_scale", "None", GQ_AT(mx.global_scale)})};

  const Fields gate_gelu{
      {kDense, "scale", "", GQ_AT(scale)},
      {kFlag, "constrain", "None", GQ_AT(gate_gelu.constrain)},
      {kReal, "clamp_value", "128.0", GQ_AT(gate_gelu.clamp_value)},
      {kText,
       "approximate",
       "'tanh'",
       GQ_AT(gate_gelu.activation),
       {{"tanh", GQ_GELU_TANH}, {"none", GQ_GELU}}},
      appended({kFoldedRows, "up", "None", GQ_AT(gate_gelu.up)}),
  };
  const std::vector<Word> ascend_roundings{
      {"rint", GQ_ROUND_RINT}, {"floor", GQ_ROUND_FLOOR}, {"round", GQ_ROUND_AWAY}};
  const Fields dual_axis{
      {kRows, "x", "", GQ_AT(x)},
      {kDense, "group_index", "None", GQ_AT(mx.group_ends)},
      {kFlag, "activate_left", "True", GQ_AT(dual_axis.activate_left)},
      {kText, "round_mode", "'rint'", GQ_AT(dual_axis.round_mode), ascend_roundings},
      {kInteger, "scale_alg", "0", GQ_AT(dual_axis.scale_alg)},
      {kInteger, "dst_type", "35", GQ_AT(dual_axis.dst_type), words_for<DstType>()},
      {kReal, "max_dtype_value", "0.0", GQ_AT(dual_axis.max_dtype_value)},
      appended({kRows, "up", "None", GQ_AT(dual_axis.up)}),
  };
  const Fields glu{
      {kText, "activation", "'silu'", GQ_AT(glu.activation), words_for<Activation>()},
      {kText, "gate", "'left'", GQ_AT(glu.gate), words_for<GateSide>()},
      {kReal, "alpha", "1.0", GQ_AT(glu.alpha)},
      {kReal, "limit", "None", GQ_AT(glu.limit)},
      {kReal, "up_bias", "0.0", GQ_AT(glu.up_bias)},
      {kFlat, "row_weight", "None", GQ_AT(glu.row_weight)},
      appended({kFoldedRows, "up", "None", GQ_AT(glu.up)}),
  };
  const Field axes{kText, "axes", "'both'", GQ_AT(mx.axes), words_for<Axes>()};
  const Fields mx = Fields{fmt, axes, scale_rule, rounding, layout, group_ends, unused_rows} + recipe;
  const Fields fake = Fields{fmt, axis, scale_rule, rounding, group_ends, unused_rows} + recipe;
  const Fields row{
      {kText, "fmt", "'int8'", GQ_AT(row.fmt), {{"int8", GQ_INT8}, {"e4m3", GQ_E4M3}}},
      {kInteger, "block", "None", GQ_AT(row.block)},
      {kDense, "smooth", "None", GQ_AT(row.smooth)},
  };
  const Fields side{
      {kRows, "data", "", GQ_AT(data)},
      {kDense, "scales", "", GQ_AT(scales)},
      {kSize, "rows", "", GQ_AT(values.shape[0])},
      {kSize, "cols", "", GQ_AT(values.shape[1])},
      fmt,
      axis,
      layout,
      group_ends,
      {kText, "dtype", "'float32'", GQ_AT(values.dtype), words_for<Dtype>()},
      unused_rows,
  };

  using namespace presets;
  using O = Options&;
  return {{
      {"gate_gelu_quant", x + gate_gelu, "Tensor",
       [](O o) { return gate_gelu_quant(o.x, o.scale, &o.gate_gelu); }},
      {"swiglu_mx_quant_with_dual_axis", dual_axis,
       "(Tensor y1, Tensor mx_scale1, Tensor y2, Tensor mx_scale2)",
       [](O o) { return swiglu_mx_quant_with_dual_axis(o.x, o.mx.group_ends, &o.dual_axis); }},
      {"mx_quant", v + mx, "Tensor[]", [](O o) { return mx_quant(o.x, seeded(o)); }},
      {"glu_mx_quant", x + glu + mx, "Tensor[]", [](O o) { return glu_mx_quant(o.x, &o.glu, seeded(o)); }},
      {"glu_backward_mx_quant", grad + x + glu + mx, "Tensor[]",
       [](O o) { return glu_backward_mx_quant(o.grad, o.x, &o.glu, seeded(o)); }},
      {"glu_quant", x + glu + row, "(Tensor data, Tensor scales)",
       [](O o) { return glu_quant(o.x, &o.glu, &o.row); }},
      {"quant", v + row, "(Tensor data, Tensor scales)", [](O o) { return quant(o.x, &o.row); }},
      {"fake_quant", v + fake, "Tensor", [](O o) { return fake_quant(o.x, seeded(o)); }},
      {"mx_dequantize", side + blocks + global_scale, "Tensor",
       [](O o) { return mx_dequantize(&o.values, &o.mx); }},
  }};
}

}  // namespace

int32_t Field::number_for(std::string_view text) const {
  const auto word = std::ranges::find(words, text, &Word::text);
  if (word != words.end()) return word->number;
  fail(name == std::string_view("dtype") ? GQ_BAD_DTYPE : GQ_BAD_VALUE, name, " is \"", text,
       "\", but must be ", one_of(words, [](const Word& choice) { return choice.text; }));
}

void Field::set(Options& options, const Value& value, const gq_tensor* tensor) const {
  const auto assign = [&]<class To, class From>(To* to, const From& from) {
    if constexpr (std::is_pointer_v<To>) {
      if (std::is_same_v<From, Array>) *to = tensor;
    } else if constexpr (std::is_same_v<From, std::string_view>) {
      *to = static_cast<To>(number_for(from));
    } else if constexpr (std::is_arithmetic_v<From>) {
      *to = static_cast<To>(from);
    }
  };
  if (value.index() > 0) std::visit(assign, place(options), value);
}

// Never destroyed, since a daemon thread may be in a call when the process exits.
const std::array<Operator, kOperatorCount>& operators() {
  static const auto* table = new std::array(make_operators());
  return *table;
}

}  // namespace gatequant::bindings
