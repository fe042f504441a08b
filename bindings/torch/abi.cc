#include "torch/abi.h"

#include <dlfcn.h>

#include <string>

#include "ops/error.h"

namespace gatequant::bindings::torch {
namespace {

Abi loaded{};

class Symbols {
 public:
  // A look-up through torch._C searches the libraries that it depends on.
  explicit Symbols(const char* extension) : library_(dlopen(extension, RTLD_LAZY | RTLD_NOLOAD)) {
    if (library_ == nullptr) fail(GQ_SYSTEM_ERROR, extension, " is not loaded");
  }

  template <class Function>
  bool find(Function*& function, const std::string& name) const {
    function = reinterpret_cast<Function*>(dlsym(library_, name.c_str()));
    return function != nullptr;
  }

  template <class Function>
  void need(Function*& function, const std::string& name) const {
    if (!find(function, name)) fail(GQ_SYSTEM_ERROR, "this torch has no ", name);
  }

  int32_t constant(const std::string& name) const {
    int32_t (*get)() = nullptr;
    if (!find(get, "torch_" + name)) need(get, "aoti_torch_" + name);
    return get();
  }

 private:
  void* library_;
};

}  // namespace

void load_abi(const char* extension) {
  const Symbols symbols(extension);
  symbols.need(loaded.library_init_def, "aoti_torch_library_init_def");
  symbols.need(loaded.library_init_impl, "aoti_torch_library_init_impl");
  symbols.need(loaded.library_def, "aoti_torch_library_def");
  symbols.need(loaded.library_impl, "torch_library_impl");
  symbols.need(loaded.is_defined, "aoti_torch_is_defined");
  symbols.need(loaded.get_data_ptr, "torch_get_mutable_data_ptr");
  symbols.need(loaded.get_const_data_ptr, "torch_get_const_data_ptr");
  symbols.need(loaded.get_dim, "aoti_torch_get_dim");
  symbols.need(loaded.get_sizes, "aoti_torch_get_sizes");
  symbols.need(loaded.get_strides, "aoti_torch_get_strides");
  symbols.need(loaded.get_dtype, "aoti_torch_get_dtype");
  symbols.need(loaded.get_device_type, "aoti_torch_get_device_type");
  symbols.need(loaded.get_device_index, "aoti_torch_get_device_index");
  symbols.need(loaded.empty_strided, "aoti_torch_empty_strided");
  symbols.need(loaded.from_blob, "aoti_torch_create_tensor_from_blob");
  symbols.need(loaded.copy, "aoti_torch_copy_");
  symbols.need(loaded.delete_tensor, "aoti_torch_delete_tensor_object");
  symbols.need(loaded.dtype_element_size, "aoti_torch_dtype_element_size");
  symbols.need(loaded.string_c_str, "torch_string_c_str");
  symbols.need(loaded.string_length, "torch_string_length");
  symbols.need(loaded.delete_string, "torch_delete_string");
  symbols.need(loaded.new_list, "torch_new_list_reserve_size");
  symbols.need(loaded.list_size, "torch_list_size");
  symbols.need(loaded.list_get_item, "torch_list_get_item");
  symbols.need(loaded.list_push_back, "torch_list_push_back");
  symbols.need(loaded.delete_list, "torch_delete_list");
  symbols.need(loaded.get_num_threads, "torch_get_num_threads");
  symbols.need(loaded.parallel_for, "torch_parallel_for");
  symbols.find(loaded.get_current_cuda_stream, "aoti_torch_get_current_cuda_stream");
  loaded.cpu = symbols.constant("device_type_cpu");
  loaded.cuda = symbols.constant("device_type_cuda");
  for (size_t i = 0; i < kDtypes.size(); ++i) {
    loaded.dtypes[i] = symbols.constant(std::string("dtype_") + kDtypes[i].name);
  }
}

const Abi& abi() { return loaded; }

void succeed(Error error, const char* doing) {
  if (error != 0) fail(GQ_SYSTEM_ERROR, "torch failed to ", doing);
}

}  // namespace gatequant::bindings::torch
