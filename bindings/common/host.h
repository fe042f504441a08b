// What an operator needs from the array library that calls it: NumPy or torch.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "gatequant/gatequant.h"

namespace gatequant::bindings {

// Packed FP4, where the host has no dtype for it. Hosts give their other foreign dtypes codes below this.
inline constexpr gq_dtype kUint8 = -1;

// A host's array, borrowed for one call.
struct Array {
  void* handle;
  void* data;
  gq_dtype dtype;
  gq_device device;
  int64_t item_bytes;
  int64_t stride_unit;  // in bytes
  std::span<const int64_t> shape;
  const int64_t* strides;

  int64_t stride_bytes(size_t dim) const { return strides[dim] * stride_unit; }
};

// An argument. monostate is None.
using Value = std::variant<std::monostate, Array, bool, int64_t, double, std::string_view>;

inline constexpr size_t kMaxArguments = 16;
inline constexpr size_t kMaxOutputs = 6;

template <class T, size_t kCapacity>
class BoundedList {
 public:
  T& add(T item) {
    T& slot = items_.at(size_) = std::move(item);
    ++size_;
    return slot;
  }
  std::span<T> all() { return {items_.data(), size_}; }

 private:
  std::array<T, kCapacity> items_;
  size_t size_ = 0;
};

class Host {
 public:
  // A dense, aligned copy that lasts until the call ends.
  virtual Array copy(const Array& array, bool column_major) = 0;
  // Adds a result, aligned to 64 bytes, and returns its memory.
  virtual void* allocate(const gq_tensor& described) = 0;
  // Called once, when nothing more is needed from the host and the work begins.
  virtual gq_context begin_work(gq_device device) = 0;
  virtual std::string dtype_name(const Array& array) = 0;

 protected:
  ~Host() = default;
};

}  // namespace gatequant::bindings
