#include "torch/abi.h"

#include <dlfcn.h>

#include "ops/error.h"

namespace gatequant::bindings::torch {

Abi abi{};

void load_abi(const char* extension) {
  // A look-up through torch._C searches the libraries that it depends on.
  void* library = dlopen(extension, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) fail(GQ_SYSTEM_ERROR, "", extension, " is not loaded");
  const auto find = [&]<class Function>(Function*& function, const std::string& name, bool needed = true) {
    function = reinterpret_cast<Function*>(dlsym(library, name.c_str()));
    if (needed && function == nullptr) fail(GQ_SYSTEM_ERROR, "", "this torch has no ", name);
    return function != nullptr;
  };
  const auto constant = [&](const std::string& name) {
    int32_t (*get)() = nullptr;
    if (!find(get, "torch_" + name, false)) find(get, "aoti_torch_" + name);
    return get();
  };

#define GQ_TORCH_FIND(prefix, name, ...) find(abi.name, #prefix #name);
  GQ_TORCH_FUNCTIONS(GQ_TORCH_FIND)
  find(abi.get_current_cuda_stream, "aoti_torch_get_current_cuda_stream", false);
  abi.cpu = constant("device_type_cpu");
  abi.cuda = constant("device_type_cuda");
  for (size_t i = 0; i < kDtypes.size(); ++i)
    abi.dtypes[i] = constant(std::string("dtype_") + kDtypes[i].name);
}

void succeed(Error error, const char* doing) {
  if (error != 0) fail(GQ_SYSTEM_ERROR, "", "torch failed to ", doing);
}

}  // namespace gatequant::bindings::torch
