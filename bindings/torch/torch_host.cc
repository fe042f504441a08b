// Runs an operator on the arguments that torch's dispatcher hands over.
#include <bit>
#include <memory>

#include "ops/tensors.h"
#include "torch/library.h"

namespace gatequant::bindings::torch {
namespace {

struct Deleter {
  void operator()(Tensor tensor) const { abi.delete_tensor_object(tensor); }
  void operator()(String string) const { abi.delete_string(string); }
  void operator()(List list) const { abi.delete_list(list); }
};
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter>;

// The kernel owns whatever is on the stack. monostate is None.
using Argument = std::variant<std::monostate, Slot, Owned<Tensor>, Owned<String>>;

template <class Handle, class T>
T read(Error (*get)(Handle, T*), Handle handle) {
  T value{};
  succeed(get(handle, &value), "describe an argument");
  return value;
}

std::pair<gq_dtype, Text> entry_for(int32_t torch_dtype) {
  const auto index = static_cast<size_t>(std::ranges::find(abi.dtypes, torch_dtype) - abi.dtypes.begin());
  return index < kDtypes.size() ? kDtypes[index]
                                : std::pair<gq_dtype, Text>{kForeign, "unknown to gatequant"};
}

int32_t torch_dtype(gq_dtype dtype) { return abi.dtypes.at(dtype_index(dtype)); }

// FSDP, among others, frees a tensor's storage and leaves its shape.
void check_storage(const char* name, Tensor tensor, const Array& array) {
  int64_t elements = read(abi.get_storage_offset, tensor) + 1;
  for (size_t dim = 0; dim < array.shape.size(); ++dim) {
    if (array.shape[dim] == 0) return;
    elements += (array.shape[dim] - 1) * array.strides[dim];
  }
  const int64_t bytes = read(abi.get_storage_size, tensor);
  require(elements * array.item_bytes <= bytes, name, " has a storage of ", bytes, " bytes, but needs ",
          elements * array.item_bytes);
}

// Asking for a writeable pointer would make torch copy a copy-on-write input.
Array view_of(const char* name, Tensor tensor, bool written) {
  if (!read(abi.is_defined, tensor)) fail(GQ_BAD_DTYPE, name, " is None, but must be a tensor");
  const int32_t dtype = read(abi.get_dtype, tensor);
  const auto item_bytes = static_cast<int64_t>(abi.dtype_element_size(dtype));
  const int32_t device_type = read(abi.get_device_type, tensor);
  require(device_type == abi.cpu || device_type == abi.cuda, name, " must be on the CPU or a CUDA device");
  Array array{.handle = tensor,
              .data = nullptr,
              .dtype = entry_for(dtype).first,
              .device = device_type == abi.cpu ? gq_device{GQ_CPU, 0}
                                               : gq_device{GQ_CUDA, read(abi.get_device_index, tensor)},
              .item_bytes = item_bytes,
              .stride_unit = item_bytes,
              .shape = {read(abi.get_sizes, tensor), static_cast<size_t>(read(abi.get_dim, tensor))},
              .strides = read(abi.get_strides, tensor)};
  check_storage(name, tensor, array);
  array.data = written ? read(abi.get_mutable_data_ptr, tensor)
                       : const_cast<void*>(read(abi.get_const_data_ptr, tensor));
  return array;
}

std::vector<int64_t> row_major_strides(std::span<const int64_t> shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;)
    strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  return strides;
}

Owned<Tensor> empty(const gq_tensor& described, std::span<const int64_t> unfolded) {
  const auto shape = unfolded.empty() ? std::span(described.shape, described.rank) : unfolded;
  const std::vector<int64_t> strides = row_major_strides(unfolded);
  // With deterministic algorithms, torch fills new GPU memory, and cannot fill FP4.
  const bool as_bytes = described.dtype == GQ_E2M1 && described.device.type == GQ_CUDA;
  Tensor tensor = nullptr;
  if (abi.empty_strided(
          std::ssize(shape), shape.data(), unfolded.empty() ? described.strides : strides.data(),
          torch_dtype(as_bytes ? kUint8 : described.dtype),
          described.device.type == GQ_CPU ? abi.cpu : abi.cuda, described.device.index, &tensor) != 0) {
    fail(GQ_OUT_OF_MEMORY, "", "torch could not allocate a tensor of shape ", ShapeOf{&described});
  }
  std::array<Slot, 2> stack{std::bit_cast<Slot>(tensor), static_cast<Slot>(torch_dtype(described.dtype))};
  if (as_bytes)
    succeed(abi.call_dispatcher("aten::view", "dtype", stack.data(), kAbiVersion), "view bytes as FP4");
  return Owned<Tensor>(std::bit_cast<Tensor>(stack[0]));
}

// One-byte dtypes are viewed as uint8, since torch cannot copy FP4.
Owned<Tensor> view_on_gpu(const Array& like, void* data, const int64_t* strides) {
  Tensor tensor = nullptr;
  succeed(abi.create_tensor_from_blob(data, std::ssize(like.shape), like.shape.data(), strides, 0,
                                      torch_dtype(like.item_bytes == 1 ? kUint8 : like.dtype), abi.cuda,
                                      like.device.index, &tensor),
          "view a tensor");
  return Owned<Tensor>(tensor);
}

void run_on_torch_threads(void* /*user_data*/, int32_t count, gq_task task, void* task_data) {
  auto run_range = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(task_data, static_cast<int32_t>(index));
  };
  const RangeTask trampoline = [](int64_t begin, int64_t end, void* data) {
    (*static_cast<decltype(run_range)*>(data))(begin, end);
  };
  succeed(abi.parallel_for(0, count, 1, trampoline, &run_range), "run its threads");
}

class TorchHost final : public Host {
 public:
  TorchHost() { results_.reserve(kChoices<Role>.size()); }

  void* allocate(const gq_tensor& described, bool is_result, std::span<const int64_t> unfolded) override {
    return read(abi.get_mutable_data_ptr,
                (is_result ? results_ : copies_).emplace_back(empty(described, unfolded)).get());
  }

  gq_context begin_work(gq_device device) override {
    gq_context context{};
    if (device.type == GQ_CUDA) {
      const auto get_stream = abi.get_current_cuda_stream;
      succeed(get_stream != nullptr ? get_stream(device.index, &context.stream) : 1, "give its CUDA stream");
      return context;
    }
    uint32_t threads = 1;
    succeed(abi.get_num_threads(&threads), "count its threads");
    context.max_workers = static_cast<int32_t>(threads);
    if (!forked) context.parallel_for = run_on_torch_threads;
    return context;
  }

  void copy(const Array& array, void* dense, const gq_context& context) override {
    if (array.device.type == GQ_CPU) return Host::copy(array, dense, context);
    const std::vector<int64_t> strides = row_major_strides(array.shape);
    succeed(abi.copy_(view_on_gpu(array, dense, strides.data()).get(),
                      view_on_gpu(array, array.data, array.strides).get(), 0),
            "copy a strided tensor");
  }

  std::string dtype_name(const Array& array) override {
    return entry_for(read(abi.get_dtype, static_cast<Tensor>(array.handle))).second;
  }

  void hand_over(Slot* stack, bool as_list) {
    List list = nullptr;
    if (as_list) succeed(abi.new_list_reserve_size(results_.size(), &list), "make a list");
    *stack = std::bit_cast<Slot>(list);
    for (Owned<Tensor>& result : results_) {
      const auto slot = std::bit_cast<Slot>(result.release());
      if (as_list) {
        succeed(abi.list_push_back(list, slot), "fill a list");
      } else {
        *stack++ = slot;
      }
    }
  }

 private:
  std::vector<Owned<Tensor>> copies_;
  std::vector<Owned<Tensor>> results_;
};

Argument adopt(const Field& field, Slot slot) {
  if (field.takes_none()) {
    const std::unique_ptr<Slot> inner(std::bit_cast<Slot*>(slot));
    if (inner == nullptr) return {};
    slot = *inner;
  }
  if (field.is_array()) return Owned<Tensor>(std::bit_cast<Tensor>(slot));
  if (field.kind == Kind::kText) return Owned<String>(std::bit_cast<String>(slot));
  return slot;
}

std::vector<Owned<Tensor>> adopt_list(Slot slot) {
  const Owned<List> list(std::bit_cast<List>(slot));
  std::vector<Owned<Tensor>> tensors(read(abi.list_size, list.get()));
  for (size_t i = 0; i < tensors.size(); ++i) {
    succeed(abi.list_get_item(list.get(), i, &slot), "read a list");
    tensors[i].reset(std::bit_cast<Tensor>(slot));
  }
  return tensors;
}

Value value_from(const Field& field, const Argument& argument) {
  if (const auto* tensor = std::get_if<Owned<Tensor>>(&argument))
    return view_of(field.name, tensor->get(), false);
  if (const auto* text = std::get_if<Owned<String>>(&argument)) {
    return std::string_view(read(abi.string_c_str, text->get()), read(abi.string_length, text->get()));
  }
  const Slot slot = std::get<Slot>(argument);
  if (field.kind == Kind::kFlag) return static_cast<uint8_t>(slot) != 0;
  return field.kind == Kind::kReal ? Value(std::bit_cast<double>(slot)) : std::bit_cast<int64_t>(slot);
}

}  // namespace

void run_on_stack(const Operator& op, Form form, Slot* stack) {
  // All of the stack is taken before anything can fail.
  const Slot* next = stack;
  const auto outputs = form.into ? adopt_list(*next++) : std::vector<Owned<Tensor>>();
  Arena arena;
  std::pmr::vector<Argument> arguments(op.fields.size(), &arena);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!form.eager || op.fields[i].is_array()) arguments[i] = adopt(op.fields[i], *next++);
  }

  require(!form.eager || eager_values != nullptr, "", "an operator that starts with _ is gatequant's own");
  std::pmr::vector<Value> own_values(form.eager ? 0 : arguments.size(), &arena);
  auto& values = form.eager ? *eager_values : own_values;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].index() > 0) values.at(i) = value_from(op.fields[i], arguments[i]);
  }
  std::pmr::vector<Array> given(outputs.size(), &arena);
  for (size_t i = 0; i < given.size(); ++i) given[i] = view_of("out", outputs[i].get(), true);

  TorchHost host;
  op.run(host, values, form.into ? Out(given) : Out());
  if (!form.into) host.hand_over(stack, op.returns == "Tensor[]");
}

}  // namespace gatequant::bindings::torch
