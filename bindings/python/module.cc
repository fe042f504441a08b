// gatequant._native. python/gatequant/_native.pyi describes it.
#include <nanobind/nanobind.h>

#include "python/numpy_host.h"
#include "python/symbolic_shapes.h"
#include "torch/dtypes.h"
#include "torch/library.h"

namespace gatequant::bindings {
namespace {

namespace nb = nanobind;

PyObject* python_error_for(gq_status status) {
  switch (status) {
    case GQ_BAD_VALUE: return PyExc_ValueError;
    case GQ_BAD_DTYPE: return PyExc_TypeError;
    case GQ_OUT_OF_MEMORY: return PyExc_MemoryError;
    default: return PyExc_RuntimeError;
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CallError& error) {
    PyErr_SetString(python_error_for(error.status()), error.what());
  }
}

const char* cpu_isa() {
  const char* name = gq_cpu_isa();
  require(name != nullptr, gq_last_error());
  return name;
}

nb::object take_torch_failure() {
  const std::optional<CallError> error = torch::take_failure();
  return error ? nb::handle(python_error_for(error->status()))(error->what()) : nb::none();
}

void define_module(nb::module_& module) {
  import_numpy();
  nb::register_exception_translator(translate);

  module.attr("version") = GATEQUANT_VERSION;
  module.def("cpu_isa", cpu_isa);
  module.def("built_with_cuda", gq_built_with_cuda);
  module.def("default_workers", gq_default_workers);
  module.def("register_torch_operators", torch::register_operators);
  module.def("take_torch_failure", take_torch_failure);
  define_shape_functions(module);

  const nb::dict numpy_operators;
  for (const Operator& op : operators()) {
    const auto run = [&op](const nb::tuple& arguments, nb::handle out) {
      return run_on_numpy(op, arguments, out);
    };
    numpy_operators[op.name] = nb::cpp_function(run, nb::arg("arguments"), nb::arg("out").none());
  }
  module.attr("numpy_operators") = numpy_operators;

  const nb::dict formats;
  for (const auto& [word, code] : kMxFormats) formats[nb::str(word.data(), word.size())] = code;
  module.attr("mx_formats") = formats;

  const nb::dict torch_dtypes;
  for (const auto& [code, name] : torch::kDtypes) torch_dtypes[nb::int_(code)] = name;
  module.attr("torch_dtypes") = torch_dtypes;
}

}  // namespace
}  // namespace gatequant::bindings

NB_MODULE(_native, module) { gatequant::bindings::define_module(module); }
