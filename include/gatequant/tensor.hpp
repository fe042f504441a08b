// Errors, tensors and execution contexts of the C++ interface. Include gatequant.hpp.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <new>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "gatequant.h"

// The inner namespace keeps these names apart from the library's own at link time.
namespace gatequant::inline api {

class Error : public std::runtime_error {
 public:
  Error(gq_status status, const char* message, const char* argument = "")
      : std::runtime_error(message), status_(status), argument_(argument) {}
  gq_status status() const noexcept { return status_; }
  // The name of the argument at fault, or "".
  const std::string& argument() const noexcept { return argument_; }

 private:
  gq_status status_;
  std::string argument_;
};

enum class Dtype : gq_dtype { GQ_DTYPES(GQ_CPP_ENUMERATOR) GQ_SCHEMES(GQ_CPP_ENUMERATOR) };

namespace detail {

inline void check(gq_status status) {
  if (status != GQ_OK) throw Error(status, gq_last_error(), gq_last_error_argument());
}

constexpr Dtype dtype_of(const float* /*data*/) { return Dtype::kFloat32; }
constexpr Dtype dtype_of(const int8_t* /*data*/) { return Dtype::kInt8; }
constexpr Dtype dtype_of(const int32_t* /*data*/) { return Dtype::kInt32; }
constexpr Dtype dtype_of(const int64_t* /*data*/) { return Dtype::kInt64; }

}  // namespace detail

// A view of memory. Those that the operators return also keep their memory alive, and copies share it.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const gq_tensor& view, std::shared_ptr<void> owner = nullptr)
      : view_(view), owner_(std::move(owner)) {}

  static Tensor vector(const void* data, Dtype dtype, int64_t length) {
    return Tensor(gq_vector(data, static_cast<gq_dtype>(dtype), length));
  }
  static Tensor matrix(const void* data, Dtype dtype, int64_t rows, int64_t cols) {
    return Tensor(gq_matrix(data, static_cast<gq_dtype>(dtype), rows, cols));
  }

  // Of an array, vector or span of float, int8_t, int32_t or int64_t. A temporary container is refused.
  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range>
  static Tensor vector(Range&& values) {
    const auto* data = std::ranges::data(values);
    return vector(data, detail::dtype_of(data), std::ranges::ssize(values));
  }
  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range>
  static Tensor matrix(Range&& values, int64_t rows, int64_t cols) {
    const auto* data = std::ranges::data(values);
    Tensor tensor = matrix(data, detail::dtype_of(data), rows, cols);
    if (gq_tensor_bytes(&tensor.view_) > std::ssize(std::as_bytes(std::span(values)))) {
      throw Error(GQ_BAD_VALUE, "values has fewer than rows * cols elements", "values");
    }
    return tensor;
  }

  // The same memory, with rows that lie `elements` apart.
  [[nodiscard]] Tensor with_row_stride(int64_t elements) const {
    Tensor tensor = *this;
    tensor.view_.strides[0] = elements;
    return tensor;
  }
  // The same address, marked as a CUDA device's. Nothing is copied.
  [[nodiscard]] Tensor on_cuda(int32_t index = 0) const {
    Tensor tensor = *this;
    tensor.view_.device = {GQ_CUDA, index};
    return tensor;
  }

  // False for an argument that is left out, or an output that is not produced.
  explicit operator bool() const { return view_.rank != 0; }

  Dtype dtype() const { return static_cast<Dtype>(view_.dtype); }
  gq_device device() const { return view_.device; }
  std::span<const int64_t> shape() const { return {view_.shape, static_cast<size_t>(view_.rank)}; }
  std::span<const int64_t> strides() const { return {view_.strides, static_cast<size_t>(view_.rank)}; }
  void* data() const { return view_.data; }

  // From the first element to the end of the last, as values of type T.
  template <class T = uint8_t>
  std::span<T> span() const {
    const int64_t bytes = gq_tensor_bytes(&view_);
    return {static_cast<T*>(view_.data), bytes < 0 ? 0 : static_cast<size_t>(bytes) / sizeof(T)};
  }

  // For the C interface. It points into this object.
  const gq_tensor* c_view() const { return *this ? &view_ : nullptr; }

 private:
  gq_tensor view_{};
  std::shared_ptr<void> owner_;
};

struct Context {
  // The most CPU threads, or CUDA blocks, to use. 0 means as many as help.
  int32_t max_workers = 0;
  // The cudaStream_t for CUDA tensors.
  void* stream = nullptr;
  // Calls task(i) for each i in [0, count), on any threads and in any order, and returns when all have.
  // Empty means the library's own thread pool.
  std::function<void(int32_t count, const std::function<void(int32_t)>& task)> parallel_for = nullptr;
  // Memory for the outputs that a call returns. Empty means operator new, which serves the CPU only.
  std::function<std::shared_ptr<void>(size_t bytes, gq_device device)> allocate = nullptr;
};

namespace detail {

inline gq_context to_c(const Context& context) {
  gq_context c{context.max_workers, nullptr, const_cast<Context*>(&context), context.stream};
  if (context.parallel_for) {
    c.parallel_for = [](void* self, int32_t count, gq_task task, void* task_data) {
      static_cast<const Context*>(self)->parallel_for(count, [=](int32_t i) { task(task_data, i); });
    };
  }
  return c;
}

inline std::shared_ptr<void> allocate_on_cpu(size_t bytes, gq_device device) {
  if (device.type != GQ_CPU) {
    throw Error(GQ_BAD_VALUE, "context.allocate is empty, but outputs on a CUDA device need it", "context");
  }
  static constexpr std::align_val_t kCacheLine{64};
  return {::operator new(bytes, kCacheLine), [](void* memory) { ::operator delete(memory, kCacheLine); }};
}

// Gives memory to an output that a query has described.
inline Tensor allocate(gq_tensor view, const Context& context) {
  const auto bytes = static_cast<size_t>(gq_tensor_bytes(&view));
  if (bytes == 0) return Tensor(view);
  auto owner = context.allocate ? context.allocate(bytes, view.device) : allocate_on_cpu(bytes, view.device);
  view.data = owner.get();
  return Tensor(view, std::move(owner));
}

}  // namespace detail
}  // namespace gatequant::inline api
