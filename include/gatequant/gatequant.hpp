// The C++20 interface of gatequant: the C calls, with typed options, exceptions and allocated outputs.
//
// Each operator allocates and returns its outputs. Its *_into form fills the caller's, such as those of
// an earlier call. Bad arguments throw gatequant::Error before anything is written.
#pragma once

#include <optional>

#include "tensor.hpp"

namespace gatequant::inline api {

// ---- Options. Their defaults are the C interface's. With `up`, x is the gate alone. ----

enum class Activation : int32_t { GQ_ACTIVATIONS(GQ_CPP_ENUMERATOR) };
enum class Gate : int32_t { GQ_GATES(GQ_CPP_ENUMERATOR) };
enum class Axes : int32_t { GQ_AXES(GQ_CPP_ENUMERATOR) };
enum class Rounding : int32_t { GQ_ROUNDINGS(GQ_CPP_ENUMERATOR) };
enum class Layout : int32_t { GQ_LAYOUTS(GQ_CPP_ENUMERATOR) };
enum class ScaleRule : int32_t { GQ_SCALE_RULES(GQ_CPP_ENUMERATOR) };
enum class AmaxScope : int32_t { GQ_AMAX_SCOPES(GQ_CPP_ENUMERATOR) };

struct GateGeluOptions {
  std::optional<bool> constrain = std::nullopt;
  float clamp_value = gq_gate_gelu_defaults().clamp_value;
  Activation activation{gq_gate_gelu_defaults().activation};
  Tensor up = Tensor();
};

struct DualAxisOptions {
  Tensor group_index = Tensor();
  bool activate_left = gq_dual_axis_defaults().activate_left;
  Rounding round_mode{gq_dual_axis_defaults().round_mode};
  int64_t scale_alg = gq_dual_axis_defaults().scale_alg;
  Dtype dst_type = static_cast<Dtype>(gq_dual_axis_defaults().dst_type);
  double max_dtype_value = gq_dual_axis_defaults().max_dtype_value;
  Tensor up = Tensor();
};

struct GluOptions {
  Activation activation{gq_glu_defaults().activation};
  Gate gate{gq_glu_defaults().gate};
  float alpha = gq_glu_defaults().alpha;
  float limit = gq_glu_defaults().limit;
  float up_bias = gq_glu_defaults().up_bias;
  Tensor row_weight = Tensor();
  Tensor up = Tensor();
};

struct MxOptions {
  Dtype fmt{gq_mx_defaults().fmt};
  Axes axes{gq_mx_defaults().axes};
  std::optional<ScaleRule> scale_rule = std::nullopt;
  Rounding rounding{gq_mx_defaults().rounding};
  Layout layout{gq_mx_defaults().layout};
  Tensor group_ends = Tensor();
  bool allow_unused_rows = false;
  bool square = false;
  bool hadamard = false;
  AmaxScope amax_scope{gq_mx_defaults().amax_scope};
  Tensor amax = Tensor();
  Tensor seed = Tensor();
  int64_t first_row = 0;
  int64_t first_col = 0;
};

struct GluQuantOptions {
  Dtype fmt{gq_glu_quant_defaults().fmt};
  int64_t block = gq_glu_quant_defaults().block;
  Tensor smooth = Tensor();
};

// ---- Results ----

struct Quantized {
  Tensor data;
  Tensor scales;
  Tensor amax = Tensor();  // these two are NVFP4's
  Tensor global_scale = Tensor();
};

struct DualAxisResult {
  Tensor y1;
  Tensor mx_scale1;
  Tensor y2;
  Tensor mx_scale2;
};

// What a call does not produce is an empty Tensor.
struct MxPair {
  Quantized row;
  Quantized col;
  Tensor padded_ends;
  Tensor row_weight_grad;
};

namespace detail {

template <class Enum>
constexpr int32_t code(Enum value) {
  return static_cast<int32_t>(value);
}

template <class Options>
inline constexpr uint32_t kStamp = GQ_STAMP + sizeof(Options);

inline gq_gate_gelu_options to_c(const GateGeluOptions& o) {
  return {kStamp<gq_gate_gelu_options>, o.constrain ? int32_t{*o.constrain} : GQ_LEFT_OUT, o.clamp_value,
          code(o.activation), o.up.c_view()};
}
inline gq_dual_axis_options to_c(const DualAxisOptions& o) {
  return {kStamp<gq_dual_axis_options>,
          o.activate_left,
          code(o.round_mode),
          o.scale_alg,
          code(o.dst_type),
          o.max_dtype_value,
          o.up.c_view()};
}
inline gq_glu_options to_c(const GluOptions& o) {
  return {kStamp<gq_glu_options>, code(o.activation), code(o.gate), o.alpha, o.limit, o.up_bias,
          o.row_weight.c_view(),  o.up.c_view()};
}
inline gq_mx_options to_c(const MxOptions& o) {
  return {kStamp<gq_mx_options>,
          code(o.fmt),
          code(o.axes),
          o.scale_rule ? code(*o.scale_rule) : GQ_LEFT_OUT,
          code(o.rounding),
          code(o.layout),
          o.allow_unused_rows,
          o.group_ends.c_view(),
          o.square,
          o.hadamard,
          code(o.amax_scope),
          o.amax.c_view(),
          nullptr,
          o.seed.c_view(),
          o.first_row,
          o.first_col};
}
inline gq_glu_quant_options to_c(const GluQuantOptions& o) {
  return {kStamp<gq_glu_quant_options>, code(o.fmt), o.block, o.smooth.c_view()};
}
inline gq_tensor to_c(const Tensor& tensor) { return tensor ? *tensor.c_view() : gq_tensor{}; }
inline gq_mx_outputs to_c(const MxPair& p) {
  return {to_c(p.row.data),    to_c(p.row.scales),      to_c(p.col.data), to_c(p.col.scales),
          to_c(p.padded_ends), to_c(p.row_weight_grad), to_c(p.row.amax), to_c(p.row.global_scale),
          to_c(p.col.amax),    to_c(p.col.global_scale)};
}
inline gq_mx_outputs to_c(const DualAxisResult& r) {
  return {to_c(r.y1), to_c(r.mx_scale1), to_c(r.y2), to_c(r.mx_scale2), {}, {}, {}, {}, {}, {}};
}

// An argument of a C call.
inline const gq_tensor* pointer_to(const gq_tensor& view) { return view.rank != 0 ? &view : nullptr; }
template <class Value>
const Value* pointer_to(const Value& value) {
  return &value;
}

template <class Function, class... Values>
void call(Function function, const Values&... values) {
  check(function(pointer_to(to_c(values))...));
}

template <class Query, class... Values>
MxPair allocate_pair(const Context& context, Query query, const Values&... values) {
  gq_mx_outputs out;
  check(query(pointer_to(to_c(values))..., &out));
  const auto made = [&](const gq_tensor& view) { return allocate(view, context); };
  return {{made(out.row_data), made(out.row_scales), made(out.row_amax), made(out.row_global_scale)},
          {made(out.col_data), made(out.col_scales), made(out.col_amax), made(out.col_global_scale)},
          made(out.padded_ends),
          made(out.row_weight_grad)};
}

template <class Query, class... Values>
Quantized allocate_side(const Context& context, Query query, const Values&... values) {
  gq_tensor data;
  gq_tensor scales;
  check(query(pointer_to(to_c(values))..., &data, &scales));
  return {allocate(data, context), allocate(scales, context)};
}

}  // namespace detail

// ---- Operators ----

inline void gate_gelu_quant_into(const Tensor& out, const Tensor& x, const Tensor& scale,
                                 const GateGeluOptions& options = {}, const Context& context = {}) {
  detail::call(gq_gate_gelu_quant, x, scale, options, out, context);
}

[[nodiscard]] inline Tensor gate_gelu_quant(const Tensor& x, const Tensor& scale,
                                            const GateGeluOptions& options = {},
                                            const Context& context = {}) {
  const gq_gate_gelu_options c_options = detail::to_c(options);
  gq_tensor view;
  detail::check(gq_gate_gelu_quant_outputs(x.c_view(), scale.c_view(), &c_options, &view));
  Tensor out = detail::allocate(view, context);
  gate_gelu_quant_into(out, x, scale, options, context);
  return out;
}

inline void swiglu_mx_quant_with_dual_axis_into(const DualAxisResult& out, const Tensor& x,
                                                const DualAxisOptions& options = {},
                                                const Context& context = {}) {
  detail::call(gq_swiglu_mx_quant_with_dual_axis, x, options.group_index, options, out, context);
}

[[nodiscard]] inline DualAxisResult swiglu_mx_quant_with_dual_axis(const Tensor& x,
                                                                   const DualAxisOptions& options = {},
                                                                   const Context& context = {}) {
  const MxPair pair = detail::allocate_pair(context, gq_swiglu_mx_quant_with_dual_axis_outputs, x,
                                            options.group_index, options);
  DualAxisResult out{pair.row.data, pair.row.scales, pair.col.data, pair.col.scales};
  swiglu_mx_quant_with_dual_axis_into(out, x, options, context);
  return out;
}

inline void mx_quant_into(const MxPair& out, const Tensor& v, const MxOptions& mx = {},
                          const Context& context = {}) {
  detail::call(gq_mx_quant, v, mx, out, context);
}

[[nodiscard]] inline MxPair mx_quant(const Tensor& v, const MxOptions& mx = {}, const Context& context = {}) {
  MxPair out = detail::allocate_pair(context, gq_mx_quant_outputs, v, mx);
  mx_quant_into(out, v, mx, context);
  return out;
}

inline void glu_mx_quant_into(const MxPair& out, const Tensor& x, const GluOptions& glu = {},
                              const MxOptions& mx = {}, const Context& context = {}) {
  detail::call(gq_glu_mx_quant, x, glu, mx, out, context);
}

[[nodiscard]] inline MxPair glu_mx_quant(const Tensor& x, const GluOptions& glu = {},
                                         const MxOptions& mx = {}, const Context& context = {}) {
  MxPair out = detail::allocate_pair(context, gq_glu_mx_quant_outputs, x, glu, mx);
  glu_mx_quant_into(out, x, glu, mx, context);
  return out;
}

inline void glu_backward_mx_quant_into(const MxPair& out, const Tensor& grad, const Tensor& x,
                                       const GluOptions& glu = {}, const MxOptions& mx = {},
                                       const Context& context = {}) {
  detail::call(gq_glu_backward_mx_quant, grad, x, glu, mx, out, context);
}

[[nodiscard]] inline MxPair glu_backward_mx_quant(const Tensor& grad, const Tensor& x,
                                                  const GluOptions& glu = {}, const MxOptions& mx = {},
                                                  const Context& context = {}) {
  MxPair out = detail::allocate_pair(context, gq_glu_backward_mx_quant_outputs, grad, x, glu, mx);
  glu_backward_mx_quant_into(out, grad, x, glu, mx, context);
  return out;
}

inline void glu_quant_into(const Quantized& out, const Tensor& x, const GluOptions& glu = {},
                           const GluQuantOptions& options = {}, const Context& context = {}) {
  detail::call(gq_glu_quant, x, glu, options, out.data, out.scales, context);
}

[[nodiscard]] inline Quantized glu_quant(const Tensor& x, const GluOptions& glu = {},
                                         const GluQuantOptions& options = {}, const Context& context = {}) {
  Quantized out = detail::allocate_side(context, gq_glu_quant_outputs, x, glu, options);
  glu_quant_into(out, x, glu, options, context);
  return out;
}

inline void quant_into(const Quantized& out, const Tensor& v, const GluQuantOptions& options = {},
                       const Context& context = {}) {
  detail::call(gq_quant, v, options, out.data, out.scales, context);
}

[[nodiscard]] inline Quantized quant(const Tensor& v, const GluQuantOptions& options = {},
                                     const Context& context = {}) {
  Quantized out = detail::allocate_side(context, gq_quant_outputs, v, options);
  quant_into(out, v, options, context);
  return out;
}

// The values are the result's `data`. `axis` takes the place of mx.axes.
inline void fake_quant_into(const Quantized& out, const Tensor& v, Axes axis = Axes::kRow, MxOptions mx = {},
                            const Context& context = {}) {
  mx.axes = axis;
  detail::call(gq_fake_quant, v, mx, MxPair{out, out, {}, {}}, context);
}

[[nodiscard]] inline Quantized fake_quant(const Tensor& v, Axes axis = Axes::kRow, MxOptions mx = {},
                                          const Context& context = {}) {
  mx.axes = axis;
  const MxPair pair = detail::allocate_pair(context, gq_fake_quant_outputs, v, mx);
  detail::call(gq_fake_quant, v, mx, pair, context);
  return axis == Axes::kRow ? pair.row : pair.col;
}

// `out` is a matrix of the shape that was quantized. `mx` is what it was quantized with, and `axis` says
// which of the pair `side` is.
inline void mx_dequantize_into(const Tensor& out, const Quantized& side, Axes axis, MxOptions mx = {},
                               const Context& context = {}) {
  mx.axes = axis;
  gq_mx_options options = detail::to_c(mx);
  options.global_scale = side.global_scale.c_view();
  const gq_context c_context = detail::to_c(context);
  detail::check(
      gq_mx_dequantize(side.data.c_view(), side.scales.c_view(), &options, out.c_view(), &c_context));
}

// "avx512", "avx2", "neon" or "reference".
inline const char* cpu_isa() {
  const char* name = gq_cpu_isa();
  detail::check(name != nullptr ? GQ_OK : GQ_BAD_VALUE);
  return name;
}

inline const char* version() { return gq_version(); }

}  // namespace gatequant::inline api
