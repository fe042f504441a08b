#include "torch/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include <utility>

namespace gatequant::bindings::torch {
namespace {

constexpr const char* kNamespace = "gatequant";

constexpr std::array<Form, 4> kForms{{{false, false}, {true, false}, {false, true}, {true, true}}};

template <size_t kIndex>
void kernel(Slot* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    run_on_stack(operators()[kIndex / kForms.size()], kForms[kIndex % kForms.size()], stack);
  } catch (const CallError& error) {
    failure = error;
    throw;
  }
}

constexpr auto kKernels = []<size_t... kIndex>(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{kernel<kIndex>...};
}(std::make_index_sequence<kForms.size() * kOperatorCount>());

const char* schema_type(Kind kind) {
  switch (kind) {
    case Kind::kFlag: return "bool";
    case Kind::kInteger: return "int";
    case Kind::kSize: return "SymInt";
    case Kind::kReal: return "float";
    case Kind::kText: return "str";
    default: return "Tensor";
  }
}

std::string signature_of(const Operator& op, Form form) {
  std::string text = form.into ? "(Tensor(a!)[] out, " : "(";
  for (const Field& field : op.fields) {
    if (form.eager && !field.is_array()) continue;
    if (&field != op.fields.data()) text += ", ";
    text += text_of(schema_type(field.kind), field.takes_none() ? "? " : " ", field.name);
    if (!field.preset.empty()) text += text_of('=', field.preset);
  }
  return text_of(text, ") -> ", form.into ? "()" : op.returns);
}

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
    abi.dtypes[i] = constant(std::string("dtype_") + kDtypes[i].second);
}

}  // namespace

// The libraries are never deleted, so that the operators last as long as the process.
void register_operators(const char* extension) {
  load_abi(extension);
  Library schemas = nullptr;
  Library cpu = nullptr;
  Library cuda = nullptr;
  succeed(abi.library_init_def(kNamespace, __FILE__, __LINE__, &schemas), "open torch.ops.gatequant");
  succeed(abi.library_init_impl(kNamespace, "CPU", __FILE__, __LINE__, &cpu), "take CPU kernels");
  succeed(abi.library_init_impl(kNamespace, "CUDA", __FILE__, __LINE__, &cuda), "take CUDA kernels");
  for (size_t i = 0; i < kKernels.size(); ++i) {
    const Operator& op = operators()[i / kForms.size()];
    const Form form = kForms[i % kForms.size()];
    const std::string name = text_of(form.eager ? "_" : "", op.name, form.into ? "_into" : "");
    succeed(abi.library_def(schemas, (name + signature_of(op, form)).c_str()), "define an operator");
    for (Library device : {cpu, cuda})
      succeed(abi.library_impl(device, name.c_str(), kKernels[i], kAbiVersion), "take a kernel");
  }
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

}  // namespace gatequant::bindings::torch
