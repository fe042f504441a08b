// Through NumPy's C interface, since ml_dtypes' arrays support neither DLPack nor the buffer protocol.
#include "python/numpy_host.h"

#include <nanobind/stl/string_view.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <vector>

namespace gatequant::bindings {
namespace {

namespace nb = nanobind;

static_assert(sizeof(npy_intp) == sizeof(int64_t));

constexpr npy_intp kAlignment = 64;

struct NumpyDtype {
  gq_dtype code;
  PyArray_Descr* descr;
};

nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

PyArrayObject* as_array(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

// Filled on first use, under the GIL, so that callers with torch tensors alone never import ml_dtypes.
const std::vector<NumpyDtype>& numpy_dtypes() {
  static std::vector<NumpyDtype> dtypes;
  if (!dtypes.empty()) return dtypes;
  nb::module_::import_("ml_dtypes");
  const nb::object dtype = nb::module_::import_("numpy").attr("dtype");
  const auto named = [&](gq_dtype code, const char* name) {
    return NumpyDtype{code, reinterpret_cast<PyArray_Descr*>(dtype(name).release().ptr())};
  };
  std::vector<NumpyDtype> found{
      named(GQ_BFLOAT16, "bfloat16"), named(GQ_FLOAT16, "float16"),     named(GQ_FLOAT32, "float32"),
      named(GQ_INT8, "int8"),         named(GQ_INT32, "int32"),         named(GQ_INT64, "int64"),
      named(GQ_INT64, "longlong"),    named(GQ_E8M0, "float8_e8m0fnu"), named(GQ_E4M3, "float8_e4m3fn"),
      named(GQ_E5M2, "float8_e5m2"),  named(kUint8, "uint8"),           named(GQ_E2M1, "uint8"),
      named(GQ_E1M2, "uint8")};
  if (dtypes.empty()) dtypes = std::move(found);  // an import lets other threads in
  return dtypes;
}

gq_dtype dtype_of(PyArrayObject* array) {
  const int number = PyArray_TYPE(array);
  if (PyArray_ISBYTESWAPPED(array)) return kUint8 - 1;
  for (const auto& [code, descr] : numpy_dtypes()) {
    if (descr->type_num == number) return code;
  }
  return kUint8 - 2 - number;
}

Array view_of(nb::handle object) {
  PyArrayObject* array = as_array(object);
  const auto* shape = reinterpret_cast<const int64_t*>(PyArray_DIMS(array));
  return {.handle = array,
          .data = PyArray_DATA(array),
          .dtype = dtype_of(array),
          .device = {GQ_CPU, 0},
          .item_bytes = std::max<int64_t>(PyArray_ITEMSIZE(array), 1),  // a void dtype has 0
          .stride_unit = 1,
          .shape = {shape, static_cast<size_t>(PyArray_NDIM(array))},
          .strides = reinterpret_cast<const int64_t*>(PyArray_STRIDES(array))};
}

[[noreturn]] void wrong_type(const char* name, nb::handle object, const char* wanted) {
  fail(GQ_BAD_DTYPE, name, " is of type ", nb::inst_name(object).c_str(), ", but must be ", wanted);
}

Array array_from(const char* name, nb::handle object) {
  if (!PyArray_Check(object.ptr())) wrong_type(name, object, "a NumPy array, like the first argument");
  return view_of(object);
}

template <class T>
T scalar_from(const char* name, nb::handle object, const char* wanted) {
  T value{};
  if (!nb::try_cast(object, value)) wrong_type(name, object, wanted);
  return value;
}

bool flag_from(const char* name, nb::handle object) {
  if (PyNumber_Check(object.ptr()) == 0) wrong_type(name, object, "True or False");
  return static_cast<bool>(nb::bool_(object));
}

Value value_from(const Parameter& parameter, nb::handle object) {
  if (parameter.takes_none() && object.is_none()) return {};
  switch (parameter.kind) {
    case Kind::kArray: return array_from(parameter.name, object);
    case Kind::kFlag: return flag_from(parameter.name, object);
    case Kind::kReal: return scalar_from<double>(parameter.name, object, "a number");
    case Kind::kText: return scalar_from<std::string_view>(parameter.name, object, "a string");
    default: return scalar_from<int64_t>(parameter.name, object, "a 64-bit integer");
  }
}

class NumpyHost final : public Host {
 public:
  Array copy(const Array& array, bool column_major) override {
    auto* source = static_cast<PyArrayObject*>(array.handle);
    return view_of(copies_.add(owned(PyArray_NewCopy(source, column_major ? NPY_FORTRANORDER : NPY_CORDER))));
  }

  // A view into a slightly larger buffer: NumPy aligns to 16 bytes only.
  void* allocate(const gq_tensor& described) override {
    const npy_intp bytes = gq_tensor_bytes(&described) + kAlignment - 1;
    nb::object buffer = owned(PyArray_SimpleNew(1, &bytes, NPY_UINT8));
    char* data = PyArray_BYTES(as_array(buffer));
    data += -reinterpret_cast<uintptr_t>(data) % kAlignment;

    PyArray_Descr* descr = std::ranges::find(numpy_dtypes(), described.dtype, &NumpyDtype::code)->descr;
    const int flags = described.strides[described.rank - 1] == 1 ? NPY_ARRAY_CARRAY : NPY_ARRAY_FARRAY;
    Py_INCREF(descr);
    const nb::handle result = results_.add(owned(PyArray_NewFromDescr(
        &PyArray_Type, descr, described.rank, reinterpret_cast<const npy_intp*>(described.shape), nullptr,
        data, flags, nullptr)));
    if (PyArray_SetBaseObject(as_array(result), buffer.release().ptr()) != 0) throw nb::python_error();
    return data;
  }

  gq_context begin_work(gq_device /*device*/) override {
    without_gil_.emplace();
    return {};
  }

  std::string dtype_name(const Array& array) override {
    const nb::handle dtype(
        reinterpret_cast<PyObject*>(PyArray_DESCR(static_cast<PyArrayObject*>(array.handle))));
    return nb::str(dtype).c_str();
  }

  nb::object finish() {
    without_gil_.reset();
    const std::span<nb::object> results = results_.all();
    if (results.size() <= 1) return results.empty() ? nb::none() : results[0];
    nb::list list;
    for (const nb::object& result : results) list.append(result);
    return list;
  }

 private:
  BoundedList<nb::object, kMaxArguments> copies_;
  BoundedList<nb::object, kMaxOutputs> results_;
  std::optional<nb::gil_scoped_release> without_gil_;  // last, so that the GIL is back before the rest go
};

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

nb::object run_on_numpy(const Operator& op, const nb::tuple& arguments, nb::handle out) {
  require(arguments.size() == op.parameters.size(), op.name, " takes ", op.parameters.size(), " arguments");
  BoundedList<Value, kMaxArguments> values;
  for (size_t i = 0; i < op.parameters.size(); ++i) values.add(value_from(op.parameters[i], arguments[i]));

  nb::tuple held;  // a list could be emptied by another thread during the work
  std::vector<Array> given;
  if (!out.is_none()) {
    held = nb::tuple(out);
    for (const nb::handle array : held) {
      given.push_back(array_from("out", array));
      require(PyArray_ISWRITEABLE(as_array(array)), "out is read-only, but must be writeable");
    }
  }

  NumpyHost host;
  Call call(host, op.parameters, values.all(),
            out.is_none() ? std::nullopt : std::optional<std::span<const Array>>(given));
  op.run(call);
  return host.finish();
}

}  // namespace gatequant::bindings
