// The library's shape rule on Python's numbers, which may be torch's symbolic sizes.
#include <numeric>

#include "ops/error.h"
#include "ops/shapes.h"
#include "python/module.h"
#include "torch/abi.h"

namespace gatequant::bindings {
namespace {

struct Size {
  Size(int64_t value = 0)
      : number(nb::int_(value)) {}  // NOLINT(google-explicit-constructor): mixes with ints
  explicit Size(nb::handle value) : number(nb::borrow(value)) {}

  friend Size operator+(const Size& a, const Size& b) { return Size(a.number + b.number); }
  friend Size operator*(const Size& a, const Size& b) { return Size(a.number * b.number); }
  friend Size operator/(const Size& a, const Size& b) { return Size(a.number.floor_div(b.number)); }

  nb::object number;
};

// The product of an array's sizes, without the last `skipped`.
Size count_of(nb::handle array, size_t skipped) {
  const nb::tuple shape(array.attr("shape"));
  Size count = 1;
  for (size_t dim = 0; dim + skipped < shape.size(); ++dim) count = count * Size(shape[dim]);
  return count;
}

void append(nb::list& outputs, const char* role, const OutputShape<Size>& shape) {
  if (shape.rank == 0) return;
  nb::list sizes;
  for (int dim = 0; dim < shape.rank; ++dim) sizes.append(shape.dims.at(static_cast<size_t>(dim)).number);
  outputs.append(nb::make_tuple(role, torch::kDtypes.at(torch::dtype_index(shape.dtype)).second, sizes,
                                shape.column_major));
}

// What a part's length along `cut` must be a multiple of for its outputs to be slices of the whole matrix's,
// or 0 if no length will do. Cutting along Axis::kRow divides the columns.
int64_t part_unit(const Request& request, Axis cut) {
  int64_t unit = cut == Axis::kRow ? codes_per_pack(request.scheme.element) : 1;
  for (const Axis axis : {Axis::kRow, Axis::kCol}) {
    if (!wants(request.axes, axis) || scale_dtype(request.scheme.scale) == 0) continue;
    const SideLayout side = side_layout(request, axis);
    if (side.packs_groups) {
      unit = 0;
    } else if (side.scale_order == ScaleOrder::kSwizzled) {
      unit = std::lcm(unit, axis == cut || request.group_ends != nullptr ? 0 : kSwizzleLines);
    } else if (axis == cut || request.scheme.square) {
      unit =
          std::lcm(unit, request.scheme.block == kWholeRow ? 0 : request.scheme.block * side.block_multiple);
    }
  }
  return unit;
}

}  // namespace

nb::tuple describe_call(const Operator& op, const nb::dict& arguments) {
  Options options;
  const gq_tensor stand_in{};
  for (const Field& field : op.fields) {
    const nb::object value = arguments.attr("get")(field.name);
    if (value.is_none()) continue;
    field.set(options,
              field.is_array()            ? Array{}
              : field.kind == Kind::kSize ? int64_t{0}
                                          : scalar_from(field, value),
              &stand_in);
  }
  const Request request = op.preset(options);

  nb::list outputs;
  Size rows;
  Size cols;
  if (options.data != nullptr) {
    rows = Size(arguments["rows"]);
    cols = Size(arguments["cols"]);
    append(outputs, "values", {options.values.dtype, 2, {rows, cols}});
  } else {
    const nb::object x = arguments[request.names->x];
    require(nb::len(nb::object(x.attr("shape"))) > 0, request.names->x, " has 0 dimensions, but must have 2");
    const Size width(x.attr("shape")[nb::int_(-1)]);
    rows = count_of(x, 1);
    cols = result_cols(request, width) / (request.grad != nullptr ? 2 : 1);
    InputSizes<Size> sizes{GQ_FLOAT32, rows, width, std::nullopt, std::nullopt};
    if (request.group_ends != nullptr) sizes.groups = count_of(arguments[request.names->group_ends], 0);
    if (request.amax != nullptr) sizes.given_amaxes = count_of(arguments["amax"], 0);
    const auto shapes = output_shapes(request, sizes);
    for (const auto& [role, word, field] : kChoices<Role>) append(outputs, word, shapes[role]);
  }
  if (request.as_values) {
    const nb::object v = arguments[request.names->x];
    outputs.clear();
    outputs.append(nb::make_tuple("like_v", v.attr("dtype").attr("__str__")().attr("removeprefix")("torch."),
                                  nb::list(v.attr("shape")), false));
  }
  const bool swizzled = side_layout(request, Axis::kRow).scale_order == ScaleOrder::kSwizzled;
  return nb::make_tuple(outputs, rows.number, cols.number, part_unit(request, Axis::kCol),
                        part_unit(request, Axis::kRow), swizzled);
}

}  // namespace gatequant::bindings
