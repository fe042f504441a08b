#include "common/call.h"

#include <sys/mman.h>

#include <algorithm>
#include <numeric>

namespace gatequant::bindings {
namespace {

bool is_empty(const Array& array) { return std::ranges::count(array.shape, 0) > 0; }

bool is_aligned(const Array& array) {
  auto bits = reinterpret_cast<intptr_t>(array.data);
  for (size_t dim = 0; dim < array.shape.size(); ++dim) {
    if (array.shape[dim] > 1) bits |= array.stride_bytes(dim);
  }
  return (bits & (array.item_bytes - 1)) == 0;
}

struct Run {
  int64_t size = 1;
  int64_t stride = 1;  // in elements
};

// Dimensions [first, end) as one, if a single stride steps through them.
std::optional<Run> fold(const Array& array, size_t first, size_t end) {
  Run run;
  for (size_t dim = end; dim-- > first;) {
    if (array.shape[dim] == 1) continue;
    const int64_t stride = array.stride_bytes(dim) / array.item_bytes;
    if (run.size == 1) run.stride = stride;
    if (!is_empty(array) && (stride < 0 || stride != run.stride * run.size)) return std::nullopt;
    run.size *= array.shape[dim];
  }
  return run;
}

bool is_dense(const Array& array, size_t first, size_t end) {
  const std::optional<Run> run = fold(array, first, end);
  return run && (run->stride == 1 || is_empty(array));
}

bool has_form(const Array& array, Form form) {
  const size_t rank = array.shape.size();
  if (!is_aligned(array)) return false;
  if (rank == 0 || form == Form::kDense || form == Form::kFlat) return is_dense(array, 0, rank);
  if (form == Form::kColumns) return is_dense(array, 0, 1) && fold(array, 1, rank);
  return is_dense(array, rank - 1, rank) && fold(array, 0, rank - 1);
}

// A rank beyond GQ_MAX_RANK is kept, for the C interface to refuse.
gq_tensor as_it_is(const Array& array, gq_dtype bytes_as) {
  const auto rank = static_cast<int32_t>(array.shape.size());
  gq_tensor tensor{array.data, array.dtype == kUint8 ? bytes_as : array.dtype, array.device, rank, {}, {}};
  for (size_t dim = 0; dim < std::min<size_t>(array.shape.size(), GQ_MAX_RANK); ++dim) {
    tensor.shape[dim] = array.shape[dim];
    tensor.strides[dim] = array.stride_bytes(dim) / array.item_bytes;
  }
  return tensor;
}

gq_tensor in_form(const Array& array, Form form, gq_dtype bytes_as) {
  const size_t rank = array.shape.size();
  if (form == Form::kFlat) {
    const int64_t size = std::reduce(array.shape.begin(), array.shape.end(), int64_t{1}, std::multiplies());
    return {array.data, array.dtype, array.device, 1, {size}, {1}};
  }
  if (form != Form::kFoldedRows || rank == 0) return as_it_is(array, bytes_as);
  const Run rows = fold(array, 0, rank - 1).value_or(Run{});
  return {array.data, array.dtype, array.device, 2, {rows.size, array.shape.back()}, {rows.stride, 1}};
}

std::string listed(std::span<const int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "[" : ", ") + std::to_string(size);
  return text + "]";
}

// A large fresh output is otherwise faulted in 4 KiB at a time, which takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] const gq_tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  if (fresh.device.type != GQ_CPU) return;
  const auto bytes = static_cast<uintptr_t>(gq_tensor_bytes(&fresh));
  if (bytes < 2 * kHugePage) return;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(fresh.data) % kHugePage;
  madvise(static_cast<char*>(fresh.data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

const gq_tensor* Call::input(const Array& array, Form form, gq_dtype bytes_as) {
  const bool usable = array.dtype < kUint8 || has_form(array, form);  // no copy of what will be refused
  const gq_tensor& tensor =
      inputs_.add(in_form(usable ? array : host_.copy(array, form == Form::kColumns), form, bytes_as));
  if (tensor.dtype < 0) foreign_dtypes_.add({tensor.dtype, host_.dtype_name(array)});
  return &tensor;
}

void Call::match_leading_dimensions(const Array& array, Form form) {
  const size_t others = form == Form::kFlat ? 0 : 1;
  if (array.shape.size() < others + 2) return;
  std::vector<int64_t> leading(array.shape.begin(), array.shape.end() - static_cast<ptrdiff_t>(others));
  std::erase(leading, 1);
  if (leading.size() < 2) return;
  const char* name = parameters_[taken_ - 1].name;
  if (leading_owner_ == nullptr) {
    leading_ = std::move(leading);
    leading_owner_ = name;
  } else if (leading != leading_) {
    fail(GQ_BAD_VALUE, name, " has leading dimensions ", listed(leading), ", but ", leading_owner_, " has ",
         listed(leading_), ": they must be the same, or folded into one");
  }
}

void Call::use_given(std::span<gq_tensor* const> outputs, std::span<const Array> given) {
  require(given.size() == outputs.size(), "out holds ", given.size(), " arrays, but this call makes ",
          outputs.size());
  for (size_t i = 0; i < given.size(); ++i) {
    gq_tensor& tensor = *outputs[i];
    tensor = as_it_is(given[i], tensor.dtype == GQ_E2M1 || tensor.dtype == GQ_E1M2 ? tensor.dtype : kUint8);
    if (tensor.dtype < 0) foreign_dtypes_.add({tensor.dtype, host_.dtype_name(given[i])});
    require(tensor.dtype < 0 || is_aligned(given[i]), "out[", i, "] is misaligned, but its address and ",
            "strides must be multiples of ", given[i].item_bytes, " bytes");
  }
}

const gq_context* Call::provide(std::initializer_list<gq_tensor*> described) {
  BoundedList<gq_tensor*, kMaxOutputs> outputs{};
  for (gq_tensor* tensor : described) {
    if (tensor->rank > 0) outputs.add(tensor);
  }
  const gq_device device = outputs.all()[0]->device;
  if (out_) {
    use_given(outputs.all(), *out_);
  } else {
    for (gq_tensor* tensor : outputs.all()) {
      tensor->data = host_.allocate(*tensor);
      prefer_huge_pages(*tensor);
    }
  }
  context_ = host_.begin_work(device);
  return &context_;
}

void Call::check(gq_status status) {
  if (status == GQ_OK) return;
  std::string message = gq_last_error();
  // The C interface knows a foreign dtype by its code alone.
  for (const auto& [code, name] : foreign_dtypes_.all()) {
    const std::string number = "dtype " + std::to_string(code) + ",";
    const size_t at = message.find(number);
    if (at != std::string::npos) message.replace(at, number.size(), "dtype " + name + ",");
  }
  throw CallError(status, message);
}

}  // namespace gatequant::bindings
