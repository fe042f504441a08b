// The checks that every tensor argument goes through.
#pragma once

#include <array>
#include <iosfwd>
#include <span>

#include "ops/shapes.h"

namespace gatequant {

using Shape = OutputShape<int64_t>;

// Print as words in error messages.
struct DtypeName {
  gq_dtype dtype;
};
struct ShapeOf {
  const gq_tensor* tensor;
};
std::ostream& operator<<(std::ostream& out, DtypeName name);
std::ostream& operator<<(std::ostream& out, ShapeOf shape);

// -1 for a view that is malformed or too large to address.
int64_t extent_bytes(const gq_tensor& tensor);

// A dense tensor with no data yet.
gq_tensor describe(const Shape& shape, gq_device device);

// Whether a tensor may have a gap between its lines.
enum class Pitch : uint8_t { kDense, kFree };

// The tensors of one call, checked as they are added.
class Arguments {
 public:
  // A vector, or a matrix with any pitch, whose shape is the caller's to choose.
  const gq_tensor& add_any(const char* name, const gq_tensor* tensor, int rank,
                           std::span<const gq_dtype> dtypes, bool written);
  const gq_tensor& add(const char* name, const gq_tensor* tensor, const Shape& shape, Pitch pitch,
                       bool written);
  // Fails if the output could not be allocated whatever the memory.
  gq_tensor describe_output(const char* name, const Shape& shape) const;

  // Checks what a shape query cannot: the addresses.
  void check_memory() const;

  gq_device device() const { return entries_[0].tensor->device; }

 private:
  struct Entry {
    const char* name;
    const gq_tensor* tensor;
    int64_t bytes;
    bool written;
  };

  // Returns whether the tensor has any elements.
  bool enter(const char* name, const gq_tensor* tensor, int rank, std::span<const gq_dtype> dtypes,
             bool written);

  // A request holds each input once, and a call has each role once.
  std::array<Entry, sizeof(Request) / sizeof(void*) + kChoices<Role>.size()> entries_;
  size_t count_ = 0;
};

int64_t element_bytes(gq_dtype dtype);

template <class Byte>
Lines<Byte> lines_of(const gq_tensor& matrix, bool column_major = false) {
  const int dim = column_major ? 1 : 0;
  const bool stepped = matrix.shape[dim] > 1 && matrix.shape[1 - dim] > 0;
  return {static_cast<Byte*>(matrix.data), stepped ? matrix.strides[dim] * element_bytes(matrix.dtype) : 0};
}

}  // namespace gatequant
