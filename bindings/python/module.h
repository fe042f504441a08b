// The parts of gatequant._native.
#pragma once

#include <nanobind/nanobind.h>

#include "common/operators.h"

namespace gatequant::bindings {

namespace nb = nanobind;

void import_numpy();

// For any field but an array.
Value scalar_from(const Field& field, nb::handle object);

// `out` is None or a sequence of arrays. Without it, returns the one result or a list of them.
nb::object run_on_numpy(const Operator& op, const nb::tuple& arguments, nb::handle out);

// The fields of gatequant._describe.Description. Of an array in `arguments`, only `.shape` is read.
nb::tuple describe_call(const Operator& op, const nb::dict& arguments);

}  // namespace gatequant::bindings
