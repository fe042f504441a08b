// Compiles only if bindings/torch/abi.h declares torch's functions as torch's own headers do.
#define USE_CUDA
#define TORCH_TARGET_VERSION 0x020B000000000000
#include <torch/csrc/stable/c/shim.h>

#include "torch/abi.h"

namespace gatequant::bindings::torch {

#define GQ_SAME(prefix, name, ...) \
  static_assert(std::is_same_v<decltype(&::prefix##name), decltype(Abi::name)>);
GQ_TORCH_FUNCTIONS(GQ_SAME)
GQ_SAME(aoti_torch_, get_current_cuda_stream)

static_assert(kAbiVersion == TORCH_VERSION_2_11_0);
static_assert(std::is_same_v<Slot, StableIValue>);
static_assert(AOTI_TORCH_SUCCESS == 0);

// The constants are all read through this one type.
using Constant = int32_t();
static_assert(std::is_same_v<decltype(aoti_torch_device_type_cpu), Constant>);
static_assert(std::is_same_v<decltype(aoti_torch_dtype_bfloat16), Constant>);
static_assert(std::is_same_v<decltype(torch_dtype_float8_e8m0fnu), Constant>);

}  // namespace gatequant::bindings::torch
