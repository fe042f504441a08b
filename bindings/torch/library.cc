#include "torch/library.h"

#include <pthread.h>

#include <utility>

#include "torch/torch_host.h"

namespace gatequant::bindings::torch {
namespace {

constexpr const char* kNamespace = "gatequant";

thread_local std::optional<CallError> failure;

template <size_t kIndex, bool kInto>
void kernel(Slot* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  try {
    run_on_stack(operators()[kIndex], kInto, stack);
  } catch (const CallError& error) {
    failure = error;
    throw;
  }
}

const char* schema_type(Kind kind) {
  switch (kind) {
    case Kind::kArray: return "Tensor";
    case Kind::kFlag: return "bool";
    case Kind::kInteger: return "int";
    case Kind::kSize: return "SymInt";
    case Kind::kReal: return "float";
    default: return "str";
  }
}

std::string name_of(const Operator& op, bool into) { return std::string(op.name) + (into ? "_into" : ""); }

std::string schema_of(const Operator& op, bool into) {
  std::ostringstream schema;
  schema << name_of(op, into) << (into ? "(Tensor(a!)[] out, " : "(");
  for (const Parameter& parameter : op.parameters) {
    if (&parameter != op.parameters.data()) schema << ", ";
    schema << schema_type(parameter.kind) << (parameter.takes_none() ? "? " : " ") << parameter.name;
    if (!parameter.preset.empty()) schema << '=' << parameter.preset;
  }
  schema << ") -> " << (into ? "()" : op.returns);
  return schema.str();
}

// The handles are never deleted, so that the operators last as long as the process.
class Library {
 public:
  Library() {
    succeed(abi().library_init_def(kNamespace, __FILE__, __LINE__, &schemas_), "open torch.ops.gatequant");
    succeed(abi().library_init_impl(kNamespace, "CPU", __FILE__, __LINE__, &cpu_), "take CPU kernels");
    succeed(abi().library_init_impl(kNamespace, "CUDA", __FILE__, __LINE__, &cuda_), "take CUDA kernels");
  }

  template <size_t... kIndex>
  void add_all(std::index_sequence<kIndex...> /*indices*/) {
    (add(operators()[kIndex], false, kernel<kIndex, false>), ...);
    (add(operators()[kIndex], true, kernel<kIndex, true>), ...);
  }

 private:
  void add(const Operator& op, bool into, Kernel run) {
    succeed(abi().library_def(schemas_, schema_of(op, into).c_str()), "define an operator");
    for (Handle device : {cpu_, cuda_}) {
      succeed(abi().library_impl(device, name_of(op, into).c_str(), run, kAbiVersion), "take a kernel");
    }
  }

  Handle schemas_ = nullptr;
  Handle cpu_ = nullptr;
  Handle cuda_ = nullptr;
};

}  // namespace

void register_operators(const char* extension) {
  load_abi(extension);
  Library().add_all(std::make_index_sequence<kOperatorCount>());
  pthread_atfork(nullptr, nullptr, leave_torch_threads);
}

std::optional<CallError> take_failure() { return std::exchange(failure, std::nullopt); }

}  // namespace gatequant::bindings::torch
