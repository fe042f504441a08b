#include "ops/tensors.h"

#include <algorithm>
#include <ostream>

#include "ops/error.h"

namespace gatequant {
namespace {

// Beyond any address space, and small enough that padding a size cannot overflow.
constexpr int64_t kMaxSize = int64_t{1} << 50;

struct DeviceName {
  gq_device device;
};

std::ostream& operator<<(std::ostream& out, DeviceName name) {
  return name.device.type == GQ_CPU ? out << "the CPU" : out << "cuda:" << name.device.index;
}

struct Numbers {
  const int64_t* values;
  int count;
};

std::ostream& operator<<(std::ostream& out, Numbers numbers) {
  out << '[';
  for (int i = 0; i < numbers.count; ++i) out << (i > 0 ? ", " : "") << numbers.values[i];
  return out << ']';
}

Numbers strides_of(const gq_tensor& tensor) { return {tensor.strides, tensor.rank}; }

bool same_device(gq_device a, gq_device b) {
  return a.type == b.type && (a.type == GQ_CPU || a.index == b.index);
}

// A stride means nothing along a dimension of size 1, or in an empty tensor.
bool has_stride(const gq_tensor& tensor, int dim, int64_t stride) {
  return tensor.shape[dim] <= 1 || tensor.strides[dim] == stride;
}

void check_strides(const char* name, const gq_tensor& tensor, const Shape& shape, Pitch pitch, bool written) {
  const gq_tensor dense = describe(shape, tensor.device);
  const int outer = shape.column_major ? 1 : 0;
  for (int dim = 0; dim < dense.rank; ++dim) {
    const bool spaced =
        pitch == Pitch::kFree && dim == outer && (!written || tensor.strides[dim] > dense.strides[dim]);
    require(spaced || has_stride(tensor, dim, dense.strides[dim]), name, " has strides ", strides_of(tensor),
            ", but must have strides ", strides_of(dense), pitch == Pitch::kFree ? " or a wider pitch" : "");
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& out, DtypeName name) {
  const auto* known = find_choice<TensorDtype>(name.dtype);
  return known != nullptr ? out << known->word : out << name.dtype;
}

std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  return out << Numbers{shape.tensor->shape, shape.tensor->rank};
}

int64_t element_bytes(gq_dtype dtype) {
  using enum TensorDtype;
  switch (static_cast<TensorDtype>(dtype)) {
    case kInt64: return 8;
    case kFloat32:
    case kInt32: return 4;
    case kFloat16:
    case kBfloat16: return 2;
    case kE5M2:
    case kE4M3:
    case kE2M3:
    case kE3M2:
    case kE2M1:
    case kE1M2:
    case kInt8:
    case kE8M0: break;
  }
  return 1;
}

int64_t extent_bytes(const gq_tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > GQ_MAX_RANK) return -1;
  bool empty = tensor.rank == 0;
  bool too_large = false;
  int64_t elements = 1;
  int64_t extent = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const int64_t size = tensor.shape[dim];
    if (size < 0 || size > kMaxSize) return -1;
    empty |= size == 0;
    if (size <= 1) continue;
    int64_t reach = 0;
    too_large |= tensor.strides[dim] < 0 || __builtin_mul_overflow(elements, size, &elements) ||
                 __builtin_mul_overflow(size - 1, tensor.strides[dim], &reach) || reach > kMaxSize;
    if (!too_large) extent += reach;
  }
  if (empty) return 0;
  return too_large || elements > kMaxSize || extent > kMaxSize ? -1 : extent * element_bytes(tensor.dtype);
}

gq_tensor describe(const Shape& shape, gq_device device) {
  gq_tensor tensor{nullptr, shape.dtype, device, shape.rank, {}, {}};
  int64_t stride = 1;
  for (int i = 0; i < shape.rank; ++i) {
    const int dim = shape.column_major ? i : shape.rank - 1 - i;
    tensor.shape[dim] = shape.dims[static_cast<size_t>(dim)];
    tensor.strides[dim] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(tensor.shape[dim], 1), &stride)) stride = INT64_MAX;
  }
  return tensor;
}

bool Arguments::enter(const char* name, const gq_tensor* tensor, int rank, std::span<const gq_dtype> dtypes,
                      bool written) {
  require(tensor != nullptr, name, " is null, but is required");
  require(tensor->rank == rank, name, " has ", tensor->rank, " dimensions, but must have ", rank);
  if (std::ranges::count(dtypes, tensor->dtype) == 0) {
    throw DtypeError(name, text_of(DtypeName{tensor->dtype}),
                     one_of(dtypes, [](gq_dtype dtype) { return DtypeName{dtype}; }));
  }
  const int64_t bytes = extent_bytes(*tensor);
  require(bytes >= 0, name, " has shape ", ShapeOf{tensor}, " and strides ", strides_of(*tensor),
          ", but none may be negative and it may span 2^50 elements at most");
  const gq_device at = tensor->device;
  require(at.type == GQ_CPU || (at.type == GQ_CUDA && at.index >= 0), name, " has device type ", at.type,
          " and index ", at.index, ", but must be on the CPU or a CUDA device");
  entries_.at(count_++) = {name, tensor, bytes, written};
  require(same_device(at, device()), name, " is on ", DeviceName{at}, ", but ", entries_[0].name, " is on ",
          DeviceName{device()}, ": all tensors must be on one device");
  return bytes > 0;
}

const gq_tensor& Arguments::add_any(const char* name, const gq_tensor* tensor, int rank,
                                    std::span<const gq_dtype> dtypes, bool written) {
  if (!enter(name, tensor, rank, dtypes, written)) return *tensor;
  require(has_stride(*tensor, rank - 1, 1), name, " has strides ", strides_of(*tensor),
          ", but the last must be 1");
  if (written)
    check_strides(name, *tensor, {tensor->dtype, rank, {tensor->shape[0], tensor->shape[1]}}, Pitch::kFree,
                  true);
  return *tensor;
}

const gq_tensor& Arguments::add(const char* name, const gq_tensor* tensor, const Shape& shape, Pitch pitch,
                                bool written) {
  const bool has_elements = enter(name, tensor, shape.rank, {&shape.dtype, 1}, written);
  require(std::equal(tensor->shape, tensor->shape + shape.rank, shape.dims.begin()), name, " has shape ",
          ShapeOf{tensor}, ", but must have shape ", Numbers{shape.dims.data(), shape.rank});
  if (has_elements) check_strides(name, *tensor, shape, pitch, written);
  return *tensor;
}

gq_tensor Arguments::describe_output(const char* name, const Shape& shape) const {
  const gq_tensor tensor = describe(shape, device());
  require(extent_bytes(tensor) >= 0, name, " would have shape ", ShapeOf{&tensor},
          ", but may have 2^50 elements at most");
  return tensor;
}

void Arguments::check_memory() const {
  const auto address = [](const Entry& entry) { return reinterpret_cast<uintptr_t>(entry.tensor->data); };
  const auto starts_in = [&](const Entry& a, const Entry& b) {
    return a.bytes > 0 && address(a) - address(b) < static_cast<uintptr_t>(b.bytes);
  };
  for (size_t i = 0; i < count_; ++i) {
    const Entry& entry = entries_[i];
    if (entry.bytes == 0) continue;
    require(address(entry) != 0, entry.name, " has shape ", ShapeOf{entry.tensor}, ", but its data is null");
    const auto size = static_cast<uintptr_t>(element_bytes(entry.tensor->dtype));
    require((address(entry) & (size - 1)) == 0, entry.name, " starts at ", entry.tensor->data,
            ", but must be aligned to its elements of ", size, " bytes");
    for (const Entry& other : std::span(entries_.data(), i)) {
      const bool overlap = starts_in(entry, other) || starts_in(other, entry);
      require(!overlap || !(entry.written || other.written), entry.name, " overlaps ", other.name,
              " in memory, but an output may overlap no other tensor");
    }
  }
}

}  // namespace gatequant
