#include "torch/torch_host.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
#include <vector>

namespace gatequant::bindings::torch {
namespace {

bool on_torch_threads = true;

template <Error (*Abi::*kDelete)(Handle)>
struct Deleter {
  void operator()(Handle handle) const { (abi().*kDelete)(handle); }
};
using Tensor = std::unique_ptr<void, Deleter<&Abi::delete_tensor>>;
using String = std::unique_ptr<void, Deleter<&Abi::delete_string>>;
using List = std::unique_ptr<void, Deleter<&Abi::delete_list>>;

template <class T>
T read(Error (*get)(Handle, T*), Handle handle) {
  T value{};
  succeed(get(handle, &value), "describe an argument");
  return value;
}

const DtypeEntry& entry_for(int32_t torch_dtype) {
  const auto index = static_cast<size_t>(std::ranges::find(abi().dtypes, torch_dtype) - abi().dtypes.begin());
  return index < kDtypes.size() ? kDtypes[index] : kOtherDtype;
}

// Asking for a writeable pointer would make torch copy a copy-on-write input.
Array view_of(const char* name, Handle tensor, bool written) {
  const Abi& api = abi();
  if (!read(api.is_defined, tensor)) fail(GQ_BAD_DTYPE, name, " is None, but must be a tensor");
  const int32_t dtype = read(api.get_dtype, tensor);
  const auto item_bytes = static_cast<int64_t>(api.dtype_element_size(dtype));
  const int32_t device_type = read(api.get_device_type, tensor);
  require(device_type == api.cpu || device_type == api.cuda, name, " must be on the CPU or a CUDA device");
  return {.handle = tensor,
          .data = written ? read(api.get_data_ptr, tensor)
                          : const_cast<void*>(read(api.get_const_data_ptr, tensor)),
          .dtype = entry_for(dtype).code,
          .device = device_type == api.cpu ? gq_device{GQ_CPU, 0}
                                           : gq_device{GQ_CUDA, read(api.get_device_index, tensor)},
          .item_bytes = item_bytes,
          .stride_unit = item_bytes,
          .shape = {read(api.get_sizes, tensor), static_cast<size_t>(read(api.get_dim, tensor))},
          .strides = read(api.get_strides, tensor)};
}

int32_t torch_dtype(gq_dtype dtype) {
  const auto index = std::ranges::find(kDtypes, dtype, &DtypeEntry::code) - kDtypes.begin();
  return abi().dtypes.at(static_cast<size_t>(index));
}

int32_t torch_device_type(gq_device device) { return device.type == GQ_CPU ? abi().cpu : abi().cuda; }

Tensor empty(std::span<const int64_t> shape, const int64_t* strides, gq_dtype dtype, gq_device device) {
  Handle tensor = nullptr;
  if (abi().empty_strided(std::ssize(shape), shape.data(), strides, torch_dtype(dtype),
                          torch_device_type(device), device.index, &tensor) != 0) {
    const int64_t elements = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    fail(GQ_OUT_OF_MEMORY, "torch could not allocate a tensor of ", elements, " elements");
  }
  return Tensor(tensor);
}

Tensor viewed_as(const Array& array, gq_dtype dtype) {
  Handle tensor = nullptr;
  succeed(abi().from_blob(array.data, std::ssize(array.shape), array.shape.data(), array.strides, 0,
                          torch_dtype(dtype), torch_device_type(array.device), array.device.index, &tensor),
          "view a tensor");
  return Tensor(tensor);
}

void run_on_torch_threads(void* /*user_data*/, int32_t count, gq_task task, void* task_data) {
  auto run_range = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(task_data, static_cast<int32_t>(index));
  };
  const RangeTask trampoline = [](int64_t begin, int64_t end, void* data) {
    (*static_cast<decltype(run_range)*>(data))(begin, end);
  };
  succeed(abi().parallel_for(0, count, 1, trampoline, &run_range), "run its threads");
}

class TorchHost final : public Host {
 public:
  // The kernel owns whatever is on the stack, so all of it is taken before anything can fail.
  std::optional<Slot> adopt(const Parameter& parameter, Slot slot) {
    if (parameter.takes_none()) {
      const std::unique_ptr<Slot> inner(std::bit_cast<Slot*>(slot));
      if (inner == nullptr) return std::nullopt;
      slot = *inner;
    }
    if (parameter.kind == Kind::kArray) tensors_.add(Tensor(std::bit_cast<Handle>(slot)));
    if (parameter.kind == Kind::kText) strings_.add(String(std::bit_cast<Handle>(slot)));
    return slot;
  }

  std::span<const Array> adopt_outputs(Slot slot) {
    const List list(std::bit_cast<Handle>(slot));
    const size_t count = read(abi().list_size, list.get());
    for (size_t i = 0; i < count; ++i) {
      succeed(abi().list_get_item(list.get(), i, &slot), "read a list");
      given_.emplace_back(std::bit_cast<Handle>(slot));
    }
    for (const Tensor& tensor : given_) given_views_.push_back(view_of("out", tensor.get(), true));
    return given_views_;
  }

  Array copy(const Array& array, bool column_major) override {
    const size_t rank = array.shape.size();
    std::vector<int64_t> strides(rank);
    int64_t stride = 1;
    for (size_t i = 0; i < rank; ++i) {
      const size_t dim = column_major ? i : rank - 1 - i;
      strides[dim] = stride;
      stride *= std::max<int64_t>(array.shape[dim], 1);
    }
    const gq_dtype copyable = array.dtype == GQ_E2M1 ? kUint8 : array.dtype;  // torch cannot copy FP4
    Handle dense = tensors_.add(empty(array.shape, strides.data(), copyable, array.device)).get();
    succeed(abi().copy(dense, viewed_as(array, copyable).get(), 0), "copy a strided tensor");
    Array view = view_of("a copy", dense, false);
    view.dtype = array.dtype;
    return view;
  }

  void* allocate(const gq_tensor& described) override {
    const std::span shape(described.shape, static_cast<size_t>(described.rank));
    return read(abi().get_data_ptr,
                results_.add(empty(shape, described.strides, described.dtype, described.device)).get());
  }

  gq_context begin_work(gq_device device) override {
    gq_context context{};
    if (device.type == GQ_CUDA) {
      const auto get_stream = abi().get_current_cuda_stream;
      succeed(get_stream != nullptr ? get_stream(device.index, &context.stream) : 1, "give its CUDA stream");
      return context;
    }
    uint32_t threads = 1;
    succeed(abi().get_num_threads(&threads), "count its threads");
    context.max_workers = static_cast<int32_t>(threads);
    if (on_torch_threads) context.parallel_for = run_on_torch_threads;
    return context;
  }

  std::string dtype_name(const Array& array) override {
    return entry_for(read(abi().get_dtype, array.handle)).name;
  }

  void hand_over(Slot* stack, bool as_list) {
    if (!as_list) {
      for (Tensor& result : results_.all()) *stack++ = std::bit_cast<Slot>(result.release());
      return;
    }
    Handle list = nullptr;
    succeed(abi().new_list(results_.all().size(), &list), "make a list");
    for (Tensor& result : results_.all()) {
      succeed(abi().list_push_back(list, std::bit_cast<Slot>(result.release())), "fill a list");
    }
    *stack = std::bit_cast<Slot>(list);
  }

 private:
  BoundedList<Tensor, kMaxArguments> tensors_;
  BoundedList<String, kMaxArguments> strings_;
  BoundedList<Tensor, kMaxOutputs> results_;
  std::vector<Tensor> given_;
  std::vector<Array> given_views_;
};

std::string_view text_of(Handle string) {
  return {read(abi().string_c_str, string), read(abi().string_length, string)};
}

Value value_from(const Parameter& parameter, std::optional<Slot> slot) {
  if (!slot) return {};
  switch (parameter.kind) {
    case Kind::kArray: return view_of(parameter.name, std::bit_cast<Handle>(*slot), false);
    case Kind::kFlag: return static_cast<uint8_t>(*slot) != 0;
    case Kind::kReal: return std::bit_cast<double>(*slot);
    case Kind::kText: return text_of(std::bit_cast<Handle>(*slot));
    default: return std::bit_cast<int64_t>(*slot);
  }
}

}  // namespace

void run_on_stack(const Operator& op, bool into, Slot* stack) {
  const size_t count = op.parameters.size();
  TorchHost host;
  std::array<std::optional<Slot>, kMaxArguments> slots;
  for (size_t i = 0; i < count; ++i) slots[i] = host.adopt(op.parameters[i], stack[into ? i + 1 : i]);
  const auto out = into ? std::optional(host.adopt_outputs(stack[0])) : std::nullopt;
  BoundedList<Value, kMaxArguments> values;
  for (size_t i = 0; i < count; ++i) values.add(value_from(op.parameters[i], slots[i]));

  Call call(host, op.parameters, values.all(), out);
  op.run(call);
  if (!into) host.hand_over(stack, op.returns_list());
}

void leave_torch_threads() { on_torch_threads = false; }

}  // namespace gatequant::bindings::torch
