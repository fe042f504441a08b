// gatequant._native. python/gatequant/_native.pyi describes it.
#include "python/module.h"

#include <algorithm>
#include <utility>

#include "ops/backends.h"
#include "torch/library.h"

namespace gatequant::bindings {
namespace {

nb::object python_error(const CallError& error) {
  switch (error.status) {
    case GQ_BAD_VALUE: return nb::handle(PyExc_ValueError)(error.what());
    case GQ_BAD_DTYPE: return nb::handle(PyExc_TypeError)(error.what());
    case GQ_OUT_OF_MEMORY: return nb::handle(PyExc_MemoryError)(error.what());
    default: return nb::handle(PyExc_RuntimeError)(error.what());
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CallError& error) {
    const nb::object raised = python_error(error);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

nb::object take_torch_failure() {
  const std::optional<CallError> error = std::exchange(torch::failure, std::nullopt);
  return error ? python_error(*error) : nb::none();
}

// torch has such a function, which takes a quarter of a small call's time.
bool begin_torch_call(const nb::tuple& arguments, nb::handle tensor_type, nb::handle name) {
  torch::failure.reset();
  return std::any_of(arguments.begin(), arguments.end(), [&](nb::handle argument) {
    const bool is_tensor =
        PyObject_TypeCheck(argument.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
    return is_tensor && nb::getattr(argument, name).is(Py_True);
  });
}

void define_module(nb::module_& module) {
  import_numpy();
  nb::register_exception_translator(translate);

  module.attr("version") = GATEQUANT_VERSION;
  module.def(
      "cpu_isa", [] { return chosen_isa().name; }, "The instruction set in use. GATEQUANT_ISA caps it.");
  module.def("built_with_cuda", gq_built_with_cuda, "Whether this build can take CUDA tensors.");
  module.def("default_workers", gq_default_workers, "The most threads that a call on NumPy arrays uses.");
  module.def("register_torch_operators", torch::register_operators);
  module.def("begin_torch_call", begin_torch_call);
  module.def("take_torch_failure", take_torch_failure);

  const nb::dict numpy_operators;
  const nb::dict describers;
  const nb::dict words;
  for (const Operator& op : operators()) {
    const auto run = [&op](const nb::tuple& arguments, nb::handle out) {
      return run_on_numpy(op, arguments, out);
    };
    numpy_operators[op.name] = nb::cpp_function(run, nb::arg("arguments"), nb::arg("out").none());
    describers[op.name] =
        nb::cpp_function([&op](const nb::dict& arguments) { return describe_call(op, arguments); });
    for (const Field& field : op.fields) {
      const nb::dict numbers;
      for (const auto& [text, number] : field.words) numbers[nb::str(text.data(), text.size())] = number;
      words[nb::make_tuple(op.name, field.name)] = numbers;
    }
  }
  module.attr("numpy_operators") = numpy_operators;
  module.attr("describers") = describers;
  module.attr("words") = words;
  module.attr("mx_formats") = words[nb::make_tuple("mx_quant", "fmt")];
}

}  // namespace
}  // namespace gatequant::bindings

NB_MODULE(_native, module) { gatequant::bindings::define_module(module); }
