// The parts of gatequant._native.
#pragma once

#include <nanobind/nanobind.h>

#include "common/operators.h"
#include "ops/error.h"

namespace gatequant::bindings {

namespace nb = nanobind;

inline nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

[[noreturn]] inline void wrong_type(const char* name, nb::handle object, const char* wanted) {
  fail(GQ_BAD_DTYPE, name, " is of type ", nb::inst_name(object).c_str(), ", but must be ", wanted);
}

void import_numpy();

// For any field but an array.
Value scalar_from(const Field& field, nb::handle object);

// `out` is None or a sequence of arrays. Without it, returns the one result or a list of them.
nb::object run_on_numpy(const Operator& op, const nb::tuple& arguments, nb::handle out);

// The fields of gatequant._describe.Description. Of an array in `arguments`, only `.shape` is read.
nb::tuple describe_call(const Operator& op, const nb::dict& arguments);

}  // namespace gatequant::bindings
