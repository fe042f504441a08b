#include "ops/presets.h"

#include <algorithm>
#include <cmath>

#include "ops/error.h"
#include "ops/tensors.h"

namespace gatequant {
namespace {

constexpr Names kMatrixNames{"v"};
constexpr Names kGluNames{"x"};
constexpr Names kQuantNames{.x = "v", .outputs = {{"data", "scales"}}};
constexpr Names kGluQuantNames{.x = "x", .outputs = {{"data", "scales"}}};
constexpr Names kGateGeluNames{.x = "x", .col_factors = "scale", .outputs = {{"out"}}};
constexpr Names kDualAxisNames{.x = "x",
                               .group_ends = "group_index",
                               .unused_rows_hint = "",
                               .outputs = {{"y1", "mx_scale1", "y2", "mx_scale2"}}};
constexpr Names kFakeQuantNames{.x = "v", .outputs = {{"out", nullptr, "out"}}};
constexpr Names kDequantizeNames{.x = "out", .outputs = {{"data", "scales", "data", "scales"}}};

// The caller's fields, and the defaults of those that were added after its program was compiled.
template <class Options>
Options read_options(const char* name, const Options* given, Options options) {
  if (given == nullptr) return options;
  const uint32_t size = given->stamp - GQ_STAMP;
  require(size <= 0xFFFF && size % alignof(Options) == 0 && size > 0, name, " has stamp ", given->stamp,
          ", but must start as a copy of its gq_*_defaults(): zeros are not the defaults");
  require(size <= sizeof options, name, " has ", size, " bytes, but this gatequant knows only ",
          sizeof options, ": the program was compiled for a later version");
  if (size == sizeof options) return *given;
  memcpy(&options, given, size);
  return options;
}

template <class Enum>
Enum choose(const char* name, int64_t number) {
  if (const Choice<Enum>* choice = find_choice<Enum>(number)) return choice->value;
  fail(GQ_BAD_VALUE, name, " is ", number, ", but must be ",
       one_of(kChoices<Enum>, [](const Choice<Enum>& choice) {
         return std::is_same_v<Enum, Format> || std::is_same_v<Enum, DstType>
                    ? text_of(static_cast<int>(choice.value), " (", choice.word, ')')
                    : choice.c_name;
       }));
}

void set_glu(Request& request, SourceKind kind, const gq_glu_options* given) {
  const gq_glu_options glu = read_options("glu", given, gq_glu_defaults());
  const auto activation = choose<Activation>("activation", glu.activation);
  const auto gate = choose<GateSide>("gate", glu.gate);
  require(glu.up == nullptr || gate == GateSide::kLeft, "gate", " is ", word_for(gate),
          ", but must be left when x is a pair of gate and up");
  require(glu.alpha >= 0x1p-64F && glu.alpha <= 0x1p64F, "alpha", " is ", glu.alpha,
          ", but must be positive, from 2^-64 to 2^64");
  require(activation == Activation::kSilu || glu.alpha == 1, "alpha", " is ", glu.alpha,
          ", but must be 1 unless the activation is silu");
  require(glu.limit >= 0, "limit", " is ", glu.limit, ", but must not be negative or NaN");
  require(std::isfinite(glu.up_bias), "up_bias", " is ", glu.up_bias, ", but must be finite");
  request.source.kind = kind;
  request.source.gate_side = gate;
  // fabs: a limit of -0 would flip the sign of the clamped zeros.
  request.source.glu =
      make_glu(activation, glu.alpha, std::fabs(glu.limit), glu.up_bias, glu.row_weight != nullptr);
  request.row_weight = glu.row_weight;
  request.up = glu.up;
}

Scheme check_scheme(Format format, const char* rounding_name, int32_t rounding, const char* also) {
  Scheme scheme = scheme_of(format);
  scheme.rounding = choose<Rounding>(rounding_name, rounding);
  require(scheme.rounding == Rounding::kRint || scheme.rounding == Rounding::kStochastic ||
              traits(scheme.element).bits == 4,
          rounding_name, " is ", word_for(scheme.rounding), ", but ", word_for(format), " takes only rint",
          also);
  return scheme;
}

void set_scale_rule(Scheme& scheme, Format format, int32_t number) {
  if (number == GQ_LEFT_OUT) return;
  scheme.rule = choose<ScaleRule>("scale_rule", number);
  scheme.rounds_scale_up = scheme.scale == ScaleKind::kFloat;
  const ScaleRule only = scheme.rounds_scale_up ? ScaleRule::kRceil : ScaleRule::kSearch;
  require(scheme.scale == ScaleKind::kPowerOfTwo || scheme.rule == only, "scale_rule", " is ",
          word_for(scheme.rule), ", but ", word_for(format), " takes only ", word_for(only), ", or none");
  require(scheme.rule != ScaleRule::kSearch || scheme.rounding != Rounding::kStochastic, "scale_rule",
          " is search, but the error of stochastic rounding is not known beforehand");
}

// The options that decide how a result is stored, which dequantizing needs too.
Request stored_as(const Names& names, const gq_tensor* x, const gq_mx_options& mx) {
  const auto format = choose<Format>("fmt", mx.fmt);
  Request request{.names = &names,
                  .scheme = check_scheme(format, "rounding", mx.rounding, " or stochastic"),
                  .axes = choose<Axes>("axes", mx.axes),
                  .layout = choose<Layout>("layout", mx.layout),
                  .allow_unused_rows = mx.allow_unused_rows,
                  .hadamard = mx.hadamard,
                  .amax_scope = choose<AmaxScope>("amax_scope", mx.amax_scope),
                  .x = x,
                  .group_ends = mx.group_ends};
  Scheme& scheme = request.scheme;
  set_scale_rule(scheme, format, mx.scale_rule);
  scheme.square = mx.square;
  require(request.layout == Layout::kPlain || codes_per_pack(scheme.element) <= 2, "layout", " is ",
          word_for(request.layout), ", but ", word_for(format), " takes only plain");
  require(request.layout != Layout::kPaired || scheme.scale == ScaleKind::kPowerOfTwo, "layout",
          " is paired, but ", word_for(format), " takes only plain and gemm");
  require(!mx.hadamard || request.layout == Layout::kGemm, "hadamard",
          " is set, but needs the gemm layout, whose groups are padded");
  require(!mx.hadamard || !mx.square, "hadamard",
          " is set, but a square block cannot hold two sides that differ");
  require(scheme.scale == ScaleKind::kTwoLevel ||
              (mx.amax == nullptr && request.amax_scope == AmaxScope::kTensor),
          "amax", " is given, but ", word_for(format), " has no global scale: only nvfp4 takes it");
  require(request.amax_scope != AmaxScope::kRow || (request.axes == Axes::kRow && !mx.square), "amax",
          " is by row, but that needs blocks that lie in one row: the row axis alone, and not square");
  return request;
}

Request mx_request(const Names& names, const gq_tensor* x, const gq_mx_options* given) {
  const gq_mx_options mx = read_options("mx", given, gq_mx_defaults());
  Request request = stored_as(names, x, mx);
  require(!mx.hadamard || request.axes != Axes::kRow, "hadamard",
          " is set, but transforms the column side, and axes is row");
  require(!mx.hadamard || mx.amax == nullptr, "hadamard",
          " is set, but a given amax is not that of the transformed values");
  require(mx.global_scale == nullptr, "global_scale", " is given, but only dequantizing takes it: give amax");
  const bool stochastic = request.scheme.rounding == Rounding::kStochastic;
  require(!stochastic || mx.seed != nullptr, "seed", " is missing, but stochastic rounding needs one");
  require(stochastic || mx.seed == nullptr, "seed", " is given, but rounding is ",
          word_for(request.scheme.rounding), ", not stochastic");
  constexpr int64_t kFarthest = int64_t{1} << 60;
  require(mx.first_row >= 0 && mx.first_row <= kFarthest, "first_row", " is ", mx.first_row,
          ", but must be from 0 to 2^60");
  require(mx.first_col >= 0 && mx.first_col <= kFarthest, "first_col", " is ", mx.first_col,
          ", but must be from 0 to 2^60");
  request.random = {nullptr, 0, mx.first_row, mx.first_col};
  request.amax = mx.amax;
  request.seed = mx.seed;
  return request;
}

void require_one_side(const Request& request) {
  require(request.axes != Axes::kBoth, "axes", " is ", +GQ_AXES_BOTH,
          ", but must name one side: GQ_AXES_ROW or GQ_AXES_COL");
}

Request row_request(const Names& names, const gq_tensor* x, const gq_glu_quant_options* given) {
  const gq_glu_quant_options options = read_options("options", given, gq_glu_quant_defaults());
  const auto* element =
      std::ranges::find(kRowElements, options.fmt, [](Element e) { return static_cast<gq_dtype>(e); });
  require(element != kRowElements.end(), "fmt", " is ", DtypeName{options.fmt}, ", but must be int8 or e4m3");
  require(options.block == kWholeRow || options.block == kFloatBlock, "block", " is ", options.block,
          ", but must be 128, or none for whole rows");
  return {.names = &names,
          .scheme = {*element, ScaleKind::kFloat, static_cast<int>(options.block)},
          .x = x,
          .col_factors = options.smooth};
}

}  // namespace

Request presets::gate_gelu_quant(const gq_tensor* x, const gq_tensor* scale,
                                 const gq_gate_gelu_options* options) {
  const gq_gate_gelu_options o = read_options("options", options, gq_gate_gelu_defaults());
  require(o.activation == GQ_GELU_TANH || o.activation == GQ_GELU, "activation", " is ", o.activation,
          ", but must be GQ_GELU_TANH or GQ_GELU");
  require(o.clamp_value >= 0, "clamp_value", " is ", o.clamp_value, ", but must not be negative or NaN");
  require(o.constrain != GQ_LEFT_OUT || o.clamp_value == gq_gate_gelu_defaults().clamp_value, "clamp_value",
          " is ", o.clamp_value, ", but constrain is left out: set it to true to clamp, or to false not to");
  require(scale != nullptr, "scale", " is null, but is required");
  gq_glu_options geglu = gq_glu_defaults();
  geglu.activation = o.activation;
  geglu.up = o.up;
  Request request{.names = &kGateGeluNames,
                  .scheme = {Element::kInt8, ScaleKind::kGiven, kWholeRow},
                  .x = x,
                  .col_factors = scale};
  set_glu(request, SourceKind::kGlu, &geglu);
  request.source.rounds_activation = true;
  request.source.clamp = o.constrain != GQ_LEFT_OUT && o.constrain != 0 ? o.clamp_value : INFINITY;
  return request;
}

Request presets::swiglu_mx_quant_with_dual_axis(const gq_tensor* x, const gq_tensor* group_index,
                                                const gq_dual_axis_options* options) {
  const gq_dual_axis_options o = read_options("options", options, gq_dual_axis_defaults());
  Request request{.names = &kDualAxisNames,
                  .scheme = check_scheme(static_cast<Format>(choose<DstType>("dst_type", o.dst_type)),
                                         "round_mode", o.round_mode, ""),
                  .axes = Axes::kBoth,
                  .layout = Layout::kPaired,
                  .takes_float32 = false,
                  .x = x,
                  .group_ends = group_index};
  require(request.scheme.rounding != Rounding::kStochastic, "round_mode",
          " is stochastic, but must be rint, floor or round");
  require(o.scale_alg == 0 || o.scale_alg == 1, "scale_alg", " is ", o.scale_alg, ", but must be 0 or 1");
  require(o.scale_alg == 0 || traits(request.scheme.element).bits == 8, "scale_alg", " is 1, but ",
          word_for(request.scheme.element), " takes only 0");
  require(o.max_dtype_value == 0, "max_dtype_value", " is ", o.max_dtype_value,
          ", but is reserved and must be 0");
  require(o.activate_left || o.up == nullptr, "activate_left",
          " is false, but must be true when x is a pair of gate and up");
  request.scheme.rule = o.scale_alg == 0 ? ScaleRule::kFloor : ScaleRule::kRceil;
  gq_glu_options swiglu = gq_glu_defaults();
  swiglu.gate = o.activate_left ? GQ_GATE_LEFT : GQ_GATE_RIGHT;
  swiglu.up = o.up;
  set_glu(request, SourceKind::kGlu, &swiglu);
  return request;
}

Request presets::mx_quant(const gq_tensor* v, const gq_mx_options* mx) {
  return mx_request(kMatrixNames, v, mx);
}

Request presets::glu_mx_quant(const gq_tensor* x, const gq_glu_options* glu, const gq_mx_options* mx) {
  Request request = mx_request(kGluNames, x, mx);
  set_glu(request, SourceKind::kGlu, glu);
  return request;
}

Request presets::glu_backward_mx_quant(const gq_tensor* grad, const gq_tensor* x, const gq_glu_options* glu,
                                       const gq_mx_options* mx) {
  Request request = mx_request(kGluNames, x, mx);
  set_glu(request, SourceKind::kGluBackward, glu);
  request.grad = grad;
  return request;
}

Request presets::glu_quant(const gq_tensor* x, const gq_glu_options* glu,
                           const gq_glu_quant_options* options) {
  Request request = row_request(kGluQuantNames, x, options);
  set_glu(request, SourceKind::kGlu, glu);
  return request;
}

Request presets::quant(const gq_tensor* v, const gq_glu_quant_options* options) {
  return row_request(kQuantNames, v, options);
}

Request presets::fake_quant(const gq_tensor* v, const gq_mx_options* mx) {
  require(!read_options("mx", mx, gq_mx_defaults()).hadamard, "hadamard",
          " is set, but fake_quant does not take it");
  Request request = mx_request(kFakeQuantNames, v, mx);
  require_one_side(request);
  require(request.layout == Layout::kPlain, "layout", " is ", word_for(request.layout),
          ", but fake_quant stores no blocks");
  request.as_values = true;
  return request;
}

Request presets::mx_dequantize(const gq_tensor* out, const gq_mx_options* given) {
  const gq_mx_options mx = read_options("mx", given, gq_mx_defaults());
  Request request = stored_as(kDequantizeNames, out, mx);
  require_one_side(request);
  const bool two_level = request.scheme.scale == ScaleKind::kTwoLevel;
  require(!two_level || mx.global_scale != nullptr, "global_scale", " is missing, but nvfp4 needs it");
  require(two_level || mx.global_scale == nullptr, "global_scale", " is given, but only nvfp4 has one");
  request.global_scale = mx.global_scale;
  return request;
}

}  // namespace gatequant
