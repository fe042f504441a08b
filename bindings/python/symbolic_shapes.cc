#include "python/symbolic_shapes.h"

#include <nanobind/stl/string_view.h>

#include "common/names.h"
#include "ops/shapes.h"

namespace gatequant::bindings {
namespace {

namespace nb = nanobind;

class Size {
 public:
  Size(int64_t value = 0)
      : number_(nb::int_(value)) {}  // NOLINT(google-explicit-constructor): mixes with ints
  explicit Size(nb::object number) : number_(std::move(number)) {}

  friend Size operator+(const Size& a, const Size& b) { return Size(a.number_ + b.number_); }
  friend Size operator*(const Size& a, const Size& b) { return Size(a.number_ * b.number_); }
  friend Size operator/(const Size& a, const Size& b) { return Size(a.number_.floor_div(b.number_)); }

  const nb::object& number() const { return number_; }

 private:
  nb::object number_;
};

// A list of (dtype code, sizes, column_major) for the outputs that are produced.
nb::list listed(std::initializer_list<OutputShape<Size>> shapes) {
  nb::list list;
  for (const OutputShape<Size>& shape : shapes) {
    if (shape.rank == 0) continue;
    nb::list sizes;
    for (int dim = 0; dim < shape.rank; ++dim) sizes.append(shape.dims.at(static_cast<size_t>(dim)).number());
    list.append(nb::make_tuple(shape.dtype, sizes, shape.column_major));
  }
  return list;
}

Size cols_of(const nb::object& width, bool gated) {
  return result_cols(gated ? Stage::kGlu : Stage::kIdentity, Size(width));
}

nb::list mx(const nb::object& rows, const nb::object& width, bool gated, std::string_view fmt,
            std::string_view axes, std::string_view layout, const nb::object& groups, bool row_weight_grad) {
  const MxShapes<Size> shapes = mx_shapes(
      static_cast<Format>(look_up("fmt", fmt, kMxFormats)), static_cast<Axes>(look_up("axes", axes, kAxes)),
      static_cast<Layout>(look_up("layout", layout, kLayouts)), Size(rows), cols_of(width, gated),
      groups.is_none() ? std::nullopt : std::optional(Size(groups)), row_weight_grad);
  return listed({shapes.row_data, shapes.row_scales, shapes.col_data, shapes.col_scales, shapes.padded_ends,
                 shapes.row_weight_grad});
}

nb::list gate_gelu(const nb::object& rows, const nb::object& width) {
  return listed({gate_gelu_shape(Size(rows), cols_of(width, true))});
}

nb::list glu_quant(const nb::object& rows, const nb::object& width, std::string_view fmt, bool blocked) {
  const auto format = static_cast<RowFormat>(look_up("fmt", fmt, kRowFormats));
  const auto [data, scales] = glu_quant_shapes(format, blocked, Size(rows), cols_of(width, true));
  return listed({data, scales});
}

nb::list dequantized(const nb::object& rows, const nb::object& cols, std::string_view dtype) {
  return listed({{look_up("dtype", dtype, kValueTypes, GQ_BAD_DTYPE), 2, {Size(rows), Size(cols)}}});
}

}  // namespace

void define_shape_functions(nb::module_& module) {
  using namespace nb::literals;
  module.def("mx_shapes", mx, "rows"_a, "width"_a, "gated"_a, "fmt"_a, "axes"_a, "layout"_a,
             "groups"_a.none(), "row_weight_grad"_a);
  module.def("gate_gelu_shapes", gate_gelu);
  module.def("glu_quant_shapes", glu_quant);
  module.def("dequantized_shapes", dequantized);
}

}  // namespace gatequant::bindings
