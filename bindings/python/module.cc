// gatequant._native. python/gatequant/_native.pyi describes it.
#include "python/module.h"

#include <nanobind/stl/string_view.h>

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

// Tensor and Parameter: the types that nothing but autograd can be watching.
std::array<nb::handle, 2> plain_tensors;

// The arguments of an operator's numbered form, or None if autograd or a subclass needs the usual one.
nb::object numbered(const Operator& op, const nb::tuple& arguments, const nb::list& out, bool grad_enabled) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  const auto is_tracked = [&](nb::handle value) {
    return grad_enabled && nb::getattr(value, requires_grad, Py_False).is(Py_True);
  };
  const auto is_plain = [&](nb::handle value) {
    return std::ranges::count(plain_tensors, value.type().ptr(), &nb::handle::ptr) > 0 && !is_tracked(value);
  };
  torch::failure.reset();
  bool plain = std::all_of(out.begin(), out.end(), is_plain);
  const nb::object result = nb::steal(PyTuple_New(std::ssize(op.fields)));
  for (size_t i = 0; i < op.fields.size(); ++i) {
    const Field& field = op.fields[i];
    nb::object value = arguments[i];
    if (field.kind == Kind::kText) {
      value = nb::int_(field.number_for(std::get<std::string_view>(scalar_from(field, value))));
    } else if (field.is_array()) {
      plain = plain && (value.is_none() || is_plain(value));
    } else if (!value.is_none() && !PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr())) {
      // torch would take a parameter's value for a number, and its gradient would be lost.
      require(!is_tracked(value), field.name, " requires grad, but has no derivative: see fake_quant");
    }
    PyTuple_SET_ITEM(result.ptr(), i, value.release().ptr());
  }
  return plain ? result : nb::none();
}

nb::dict words_of(const Operator& op, std::string_view argument) {
  const nb::dict words;
  for (const Field& field : op.fields) {
    if (field.name != argument) continue;
    for (const auto& [text, number] : field.words) words[nb::str(text.data(), text.size())] = number;
  }
  return words;
}

void define_module(nb::module_& module) {
  import_numpy();
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);  // the operators last as long as the process

  module.attr("version") = GATEQUANT_VERSION;
  module.def(
      "cpu_isa", [] { return chosen_isa().name; }, "The instruction set in use. GATEQUANT_ISA caps it.");
  module.def("built_with_cuda", gq_built_with_cuda, "Whether this build can take CUDA tensors.");
  module.def("default_workers", gq_default_workers, "The most threads that a call on NumPy arrays uses.");
  module.def("take_torch_failure", take_torch_failure);
  module.def("register_torch_operators", [](const char* extension, nb::handle tensor, nb::handle parameter) {
    torch::register_operators(extension);
    plain_tensors = {tensor, parameter};
  });

  nb::class_<Operator>(module, "Operator")
      .def("run_on_numpy", run_on_numpy, nb::arg(), nb::arg().none())
      .def("describe", describe_call)
      .def("numbered", numbered)
      .def("words", words_of);
  const nb::dict by_name;
  for (const Operator& op : operators()) by_name[op.name] = nb::cast(&op, nb::rv_policy::reference);
  module.attr("operators") = by_name;
  module.attr("mx_formats") = by_name["mx_quant"].attr("words")("fmt");
}

}  // namespace
}  // namespace gatequant::bindings

NB_MODULE(_native, module) { gatequant::bindings::define_module(module); }
