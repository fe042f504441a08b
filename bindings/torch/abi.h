// The part of torch's stable C ABI that is used here, as of 2.11: see torch/csrc/stable/c/shim.h.
//
// It is looked up in the running torch, not linked. So the build needs no torch, and one binary serves
// NumPy alone, CPU-only torch and CUDA torch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "torch/dtypes.h"

namespace gatequant::bindings::torch {

inline constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

using Handle = void*;
using Error = int32_t;  // 0 is success
// An argument or result. An optional one is null, or points to a Slot made with `new`.
using Slot = uint64_t;
using Kernel = void (*)(Slot* stack, uint64_t arguments, uint64_t results);
using RangeTask = void (*)(int64_t begin, int64_t end, void* data);

struct Abi {
  Error (*library_init_def)(const char* space, const char* file, uint32_t line, Handle* library);
  Error (*library_init_impl)(const char* space, const char* key, const char* file, uint32_t line,
                             Handle* library);
  Error (*library_def)(Handle library, const char* schema);
  Error (*library_impl)(Handle library, const char* name, Kernel kernel, uint64_t abi_version);

  Error (*is_defined)(Handle tensor, bool* defined);
  Error (*get_data_ptr)(Handle tensor, void** data);
  Error (*get_const_data_ptr)(Handle tensor, const void** data);
  Error (*get_dim)(Handle tensor, int64_t* rank);
  Error (*get_sizes)(Handle tensor, int64_t** sizes);
  Error (*get_strides)(Handle tensor, int64_t** strides);
  Error (*get_dtype)(Handle tensor, int32_t* dtype);
  Error (*get_device_type)(Handle tensor, int32_t* type);
  Error (*get_device_index)(Handle tensor, int32_t* index);
  Error (*empty_strided)(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                         int32_t device_type, int32_t device_index, Handle* tensor);
  Error (*from_blob)(void* data, int64_t rank, const int64_t* sizes, const int64_t* strides, int64_t offset,
                     int32_t dtype, int32_t device_type, int32_t device_index, Handle* tensor);
  Error (*copy)(Handle to, Handle from, int32_t non_blocking);
  Error (*delete_tensor)(Handle tensor);
  size_t (*dtype_element_size)(int32_t dtype);

  Error (*string_c_str)(Handle string, const char** text);
  Error (*string_length)(Handle string, size_t* length);
  Error (*delete_string)(Handle string);

  Error (*new_list)(size_t capacity, Handle* list);
  Error (*list_size)(Handle list, size_t* size);
  Error (*list_get_item)(Handle list, size_t index, Slot* item);
  Error (*list_push_back)(Handle list, Slot item);
  Error (*delete_list)(Handle list);

  Error (*get_num_threads)(uint32_t* threads);
  Error (*parallel_for)(int64_t begin, int64_t end, int64_t grain, RangeTask task, void* data);
  Error (*get_current_cuda_stream)(int32_t device_index, void** stream);  // null in a torch without CUDA

  int32_t cpu;
  int32_t cuda;
  std::array<int32_t, kDtypes.size()> dtypes;  // torch's numbers for kDtypes
};

// `extension` is the path of torch._C, which must be loaded.
void load_abi(const char* extension);
const Abi& abi();

// Throws if one of torch's functions failed.
void succeed(Error error, const char* doing);

}  // namespace gatequant::bindings::torch
