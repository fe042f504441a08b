// The part of torch's stable C ABI that is used here, as of 2.11. tests/python/torch_abi.cc holds it against
// torch's headers.
//
// It is looked up in the running torch, not linked. So the build needs no torch, and one binary serves
// NumPy alone, CPU-only torch and CUDA torch.
#pragma once

#include <algorithm>
#include <array>

#include "common/host.h"
#include "ops/error.h"

struct AtenTensorOpaque;
struct StableListOpaque;
struct StringOpaque;
struct TorchLibraryOpaque;

namespace gatequant::bindings::torch {

inline constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

using Tensor = AtenTensorOpaque*;
using List = StableListOpaque*;
using String = StringOpaque*;
using Library = TorchLibraryOpaque*;
using Error = int32_t;  // 0 is success
// An argument or result. An optional one is null, or points to a Slot made with `new`.
using Slot = uint64_t;
using Kernel = void (*)(Slot* stack, uint64_t arguments, uint64_t results);
using RangeTask = void (*)(int64_t begin, int64_t end, void* data);
using Sizes = const int64_t*;
using Text = const char*;

// X(prefix of the symbol, the rest of it, its type)
// clang-format off
#define GQ_TORCH_FUNCTIONS(X) \
  X(aoti_torch_, library_init_def, Error(Text space, Text file, uint32_t line, Library*)) \
  X(aoti_torch_, library_init_impl, Error(Text space, Text key, Text file, uint32_t line, Library*)) \
  X(aoti_torch_, library_def, Error(Library, Text schema)) \
  X(torch_, library_impl, Error(Library, Text name, Kernel, uint64_t abi_version)) \
  X(torch_, call_dispatcher, Error(Text name, Text overload, Slot* stack, uint64_t abi_version)) \
  X(aoti_torch_, is_defined, Error(Tensor, bool*)) \
  X(torch_, get_mutable_data_ptr, Error(Tensor, void**)) \
  X(torch_, get_const_data_ptr, Error(Tensor, const void**)) \
  X(aoti_torch_, get_dim, Error(Tensor, int64_t*)) \
  X(aoti_torch_, get_sizes, Error(Tensor, int64_t**)) \
  X(aoti_torch_, get_strides, Error(Tensor, int64_t**)) \
  X(aoti_torch_, get_storage_offset, Error(Tensor, int64_t*)) \
  X(aoti_torch_, get_storage_size, Error(Tensor, int64_t* bytes)) \
  X(aoti_torch_, get_dtype, Error(Tensor, int32_t*)) \
  X(aoti_torch_, get_device_type, Error(Tensor, int32_t*)) \
  X(aoti_torch_, get_device_index, Error(Tensor, int32_t*)) \
  X(aoti_torch_, empty_strided, \
    Error(int64_t rank, Sizes, Sizes strides, int32_t dtype, int32_t device, int32_t index, Tensor*)) \
  X(aoti_torch_, create_tensor_from_blob, \
    Error(void*, int64_t rank, Sizes, Sizes strides, int64_t offset, int32_t dtype, int32_t device, \
          int32_t index, Tensor*)) \
  X(aoti_torch_, copy_, Error(Tensor to, Tensor from, int32_t non_blocking)) \
  X(aoti_torch_, delete_tensor_object, Error(Tensor)) \
  X(aoti_torch_, dtype_element_size, size_t(int32_t dtype)) \
  X(torch_, string_c_str, Error(String, Text*)) \
  X(torch_, string_length, Error(String, size_t*)) \
  X(torch_, delete_string, Error(String)) \
  X(torch_, new_list_reserve_size, Error(size_t, List*)) \
  X(torch_, list_size, Error(List, size_t*)) \
  X(torch_, list_get_item, Error(List, size_t index, Slot*)) \
  X(torch_, list_push_back, Error(List, Slot)) \
  X(torch_, delete_list, Error(List)) \
  X(torch_, get_num_threads, Error(uint32_t*)) \
  X(torch_, parallel_for, Error(int64_t begin, int64_t end, int64_t grain, RangeTask, void* data))

// torch's names for the library's dtypes, and for others that error messages may meet.
inline constexpr auto kDtypes = std::to_array<std::pair<gq_dtype, Text>>({
    {GQ_BFLOAT16, "bfloat16"}, {GQ_FLOAT16, "float16"}, {GQ_FLOAT32, "float32"},
    {GQ_E8M0, "float8_e8m0fnu"}, {GQ_E4M3, "float8_e4m3fn"}, {GQ_E5M2, "float8_e5m2"},
    {GQ_E2M1, "float4_e2m1fn_x2"}, {kUint8, "uint8"},
    {GQ_INT8, "int8"}, {GQ_INT32, "int32"}, {GQ_INT64, "int64"},
    {kForeign, "bool"}, {kForeign, "int16"}, {kForeign, "uint16"}, {kForeign, "uint32"}, {kForeign, "uint64"},
    {kForeign, "float64"}, {kForeign, "complex64"}, {kForeign, "complex128"},
    {kForeign, "float8_e4m3fnuz"}, {kForeign, "float8_e5m2fnuz"}});
// clang-format on

// A packed format that torch lacks is uint8.
inline size_t dtype_index(gq_dtype code) {
  const auto* found = std::ranges::find(kDtypes, code, &std::pair<gq_dtype, Text>::first);
  return found != kDtypes.end() ? static_cast<size_t>(found - kDtypes.begin()) : dtype_index(kUint8);
}

struct Abi {
#define GQ_TORCH_POINTER(prefix, name, ...) std::add_pointer_t<__VA_ARGS__> name;
  GQ_TORCH_FUNCTIONS(GQ_TORCH_POINTER)
  Error (*get_current_cuda_stream)(int32_t device_index, void** stream);  // null in a torch without CUDA

  int32_t cpu;
  int32_t cuda;
  std::array<int32_t, kDtypes.size()> dtypes;  // torch's numbers for kDtypes
};

inline Abi abi{};  // filled in by register_operators()

inline void succeed(Error error, const char* doing) {
  if (error != 0) fail(GQ_SYSTEM_ERROR, "", "torch failed to ", doing);
}

}  // namespace gatequant::bindings::torch
