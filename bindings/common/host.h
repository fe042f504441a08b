// What an operator needs from the array library that calls it: NumPy or torch.
#pragma once

#include <array>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "gatequant/gatequant.h"

namespace gatequant::bindings {

inline constexpr gq_dtype kUint8 = -1;  // packed FP4, where the host has no dtype for it
inline constexpr gq_dtype kForeign = -2;

// Memory for one call's lists, on the stack until it runs out. From the heap they cost a tenth of a small
// call.
class Arena : public std::pmr::monotonic_buffer_resource {
 public:
  Arena() : monotonic_buffer_resource(&bytes_, sizeof bytes_, std::pmr::new_delete_resource()) {}

 private:
  std::array<std::byte, 4096> bytes_;
};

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

// The memory that a caller gives for the results, if any.
using Out = std::optional<std::span<const Array>>;

class Host {
 public:
  // Memory aligned to 64 bytes: the next result, or else memory that lasts until the call ends.
  // The host's array is row-major with the shape `unfolded`, unless that is empty.
  virtual void* allocate(const gq_tensor& described, bool is_result, std::span<const int64_t> unfolded) = 0;
  // Called once, when all memory is allocated and the work begins.
  virtual gq_context begin_work(gq_device device) = 0;
  // Fills `dense` from an array of any strides, in row-major order. This one is for the CPU.
  virtual void copy(const Array& array, void* dense, const gq_context& context);
  virtual std::string dtype_name(const Array& array) = 0;

 protected:
  ~Host() = default;
};

}  // namespace gatequant::bindings
