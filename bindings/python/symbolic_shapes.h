// The library's shape rule on Python's numbers, which may be torch's symbolic sizes.
#pragma once

#include <nanobind/nanobind.h>

namespace gatequant::bindings {

void define_shape_functions(nanobind::module_& module);

}  // namespace gatequant::bindings
