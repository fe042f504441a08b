// Runs the operators on NumPy arrays.
#pragma once

#include <nanobind/nanobind.h>

#include "common/operators.h"

namespace gatequant::bindings {

void import_numpy();

// `out` is None or a sequence of arrays. Returns what the operator's torch form does, or None with `out`.
nanobind::object run_on_numpy(const Operator& op, const nanobind::tuple& arguments, nanobind::handle out);

}  // namespace gatequant::bindings
