#include "ops/tensors.h"

#include <algorithm>
#include <ostream>
#include <span>

#include "ops/error.h"

namespace gatequant {
namespace {

// Beyond any address space, and small enough that padding a size cannot overflow.
constexpr int64_t kMaxSize = int64_t{1} << 50;

struct DtypeList {
  std::initializer_list<gq_dtype> dtypes;
};

std::ostream& operator<<(std::ostream& out, DtypeList list) {
  size_t left = list.dtypes.size();
  for (const gq_dtype dtype : list.dtypes) {
    out << DtypeName{dtype};
    if (--left > 0) out << (left == 1 ? " or " : ", ");
  }
  return out;
}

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

}  // namespace

std::ostream& operator<<(std::ostream& out, DtypeName name) {
  switch (name.dtype) {
    case GQ_FLOAT32: return out << "float32";
    case GQ_FLOAT16: return out << "float16";
    case GQ_BFLOAT16: return out << "bfloat16";
    case GQ_INT8: return out << "int8";
    case GQ_INT32: return out << "int32";
    case GQ_INT64: return out << "int64";
    case GQ_E8M0: return out << "e8m0";
    case GQ_E5M2: return out << "e5m2";
    case GQ_E4M3: return out << "e4m3";
    case GQ_E2M1: return out << "e2m1";
    case GQ_E1M2: return out << "e1m2";
    default: return out << name.dtype;
  }
}

std::ostream& operator<<(std::ostream& out, ShapeOf shape) {
  return out << Numbers{shape.tensor->shape, shape.tensor->rank};
}

int64_t element_bytes(gq_dtype dtype) {
  if (dtype == GQ_INT64) return 8;
  if (dtype == GQ_FLOAT32 || dtype == GQ_INT32) return 4;
  return dtype == GQ_FLOAT16 || dtype == GQ_BFLOAT16 ? 2 : 1;
}

int64_t extent_bytes(const gq_tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > GQ_MAX_RANK) return -1;
  const std::span shape(tensor.shape, static_cast<size_t>(tensor.rank));
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0 || size > kMaxSize; })) return -1;
  if (shape.empty() || std::ranges::count(shape, 0) > 0) return 0;
  __int128_t elements = 1;
  __int128_t extent = 1;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] < 0) return -1;
    elements *= tensor.shape[dim];
    extent += __int128_t{tensor.shape[dim] - 1} * tensor.strides[dim];
    if (elements > kMaxSize || extent > kMaxSize) return -1;
  }
  return static_cast<int64_t>(extent) * element_bytes(tensor.dtype);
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

const gq_tensor& check_kind(const char* name, const gq_tensor* tensor, int rank,
                            std::initializer_list<gq_dtype> dtypes) {
  require(tensor != nullptr, name, " is null, but is required");
  require(tensor->rank == rank, name, " has ", tensor->rank, " dimensions, but must have ", rank);
  if (std::ranges::count(dtypes, tensor->dtype) == 0) {
    fail(GQ_BAD_DTYPE, name, " has dtype ", DtypeName{tensor->dtype}, ", but must be ", DtypeList{dtypes});
  }
  require(extent_bytes(*tensor) >= 0, name, " has shape ", ShapeOf{tensor}, " and strides ",
          strides_of(*tensor), ", but none may be negative and it may span 2^50 elements at most");
  return *tensor;
}

void Arguments::add(const char* name, const gq_tensor& tensor, bool written) {
  const gq_device at = tensor.device;
  require(at.type == GQ_CPU || (at.type == GQ_CUDA && at.index >= 0), name, " has device type ", at.type,
          " and index ", at.index, ", but must be on the CPU or a CUDA device");
  entries_.at(count_++) = {name, &tensor, extent_bytes(tensor), written};
  require(same_device(at, device()), name, " is on ", DeviceName{at}, ", but ", entries_[0].name, " is on ",
          DeviceName{device()}, ": all tensors must be on one device");
}

const gq_tensor& Arguments::input(const char* name, const gq_tensor* tensor, int rank,
                                  std::initializer_list<gq_dtype> dtypes) {
  add(name, check_kind(name, tensor, rank, dtypes), false);
  require(entries_[count_ - 1].bytes == 0 || has_stride(*tensor, rank - 1, 1), name, " has strides ",
          strides_of(*tensor), ", but the last must be 1");
  return *tensor;
}

void Arguments::add_shaped(const char* name, const gq_tensor* tensor, const Shape& shape, Pitch pitch,
                           bool written) {
  add(name, check_kind(name, tensor, shape.rank, {shape.dtype}), written);
  const gq_tensor dense = describe_output(name, shape);
  require(std::equal(dense.shape, dense.shape + dense.rank, tensor->shape), name, " has shape ",
          ShapeOf{tensor}, ", but must have shape ", ShapeOf{&dense});
  if (entries_[count_ - 1].bytes == 0) return;
  const int outer = shape.column_major ? 1 : 0;
  for (int dim = 0; dim < dense.rank; ++dim) {
    const bool spaced =
        pitch == Pitch::kFree && dim == outer && (!written || tensor->strides[dim] > dense.strides[dim]);
    require(spaced || has_stride(*tensor, dim, dense.strides[dim]), name, " has strides ",
            strides_of(*tensor), ", but must have strides ", strides_of(dense),
            pitch == Pitch::kFree ? " or a wider pitch" : "");
  }
}

void Arguments::input(const char* name, const gq_tensor* tensor, const Shape& shape, Pitch pitch) {
  add_shaped(name, tensor, shape, pitch, false);
}

void Arguments::output(const char* name, const gq_tensor* tensor, const Shape& shape, Pitch pitch) {
  if (shape.rank > 0) add_shaped(name, tensor, shape, pitch, true);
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
