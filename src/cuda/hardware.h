// All that the kernels need from the GPU and its runtime: PTX, shared memory and the launch.
// The emulator in tests/cuda replaces this file, and no other.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdio>

#include "cuda/device_limits.h"
#include "plan/backend.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "gatequant needs compute capability 8.0 or later: set CMAKE_CUDA_ARCHITECTURES, or GATEQUANT_CUDA=OFF"
#endif

#define GQ_DEVICE __device__ __forceinline__
// After a long lambda's parameters. A call would put all that it captures on the stack.
#define GQ_INLINED __attribute__((always_inline))
// For rare cases: one copy, out of the main path's way.
#define GQ_COLD static __device__ __noinline__
// At most `threads` a thread block, in few enough registers for `blocks` of them to share a multiprocessor.
#define GQ_KERNEL(threads, blocks) static __global__ __launch_bounds__(threads, blocks)

namespace gatequant::cuda {

// ---- Memory ----

// `at` must be aligned for T.
template <class T>
GQ_DEVICE T load(const void* at) {
  return *static_cast<const T*>(at);
}

template <class T>
GQ_DEVICE void store(void* at, T value) {
  *static_cast<T*>(at) = value;
}

template <class T>
GQ_DEVICE T& shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

// Starts a copy of 4 or 16 aligned bytes from global to shared memory.
template <int kBytes>
GQ_DEVICE void start_copy(void* to, const void* from) {
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const size_t global = __cvta_generic_to_global(from);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
  }
}

// Waits for this thread's copies.
GQ_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Raises a word of global memory to `value`. Most calls would change nothing, so they look first.
GQ_DEVICE void raise_to(void* at, uint32_t value) {
  if (*static_cast<volatile uint32_t*>(at) < value) atomicMax(static_cast<uint32_t*>(at), value);
}

// ---- Arithmetic ----

// 1 / value, correctly rounded for values in [2^-60, 2^126]; 0 or NaN above. These are the instructions of
// __frcp_rn() without its branch on the exponent.
GQ_DEVICE float reciprocal(float value) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
  return fmaf(estimate, fmaf(-value, estimate, 1.0F), estimate);
}

// `value` within ±bound; anything for a NaN.
GQ_DEVICE float clamp_magnitude(float value, float bound) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
#else
  return fminf(fmaxf(value, -bound), bound);
#endif
}

// The larger magnitude at each place of two pairs of 16-bit floats, with any sign. A NaN wins.
template <class Pair>
GQ_DEVICE uint32_t larger_pair(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (std::is_same_v<Pair, __half2>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  return bit_cast<uint32_t>(__hmax2_nan(__habs2(bit_cast<Pair>(a)), __habs2(bit_cast<Pair>(b))));
#endif
}

// Stops the compiler from computing `value` again for each later use.
GQ_DEVICE void keep_in_register(float& value) { asm volatile("" : "+f"(value)); }

// Four int8 values, the first in the low byte: rounded to nearest-even and saturated, 0 for a NaN.
GQ_DEVICE uint32_t to_int8(float a, float b, float c, float d) {
  // PTX defines this conversion for every float. __float2int_rn() does not.
  const auto nearest = [](float value) {
    int whole;
    asm("cvt.rni.s32.f32 %0, %1;" : "=r"(whole) : "f"(value));
    return whole;
  };
  uint32_t word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(nearest(d)), "r"(nearest(c)));
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(nearest(b)), "r"(nearest(a)));
  return word;
}

GQ_DEVICE bool converts_to_fp8() {
#if __CUDA_ARCH__ >= 890
  return true;
#else
  return false;
#endif
}

// Four FP8 codes, the first in the low byte: rounded to nearest-even and saturated, any NaN for a NaN.
// Only where converts_to_fp8().
GQ_DEVICE uint32_t to_fp8(__nv_fp8_interpretation_t format, float a, float b, float c, float d) {
  const uint16_t low = __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, format);
  const uint16_t high = __nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, format);
  uint32_t word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));  // merges into the conversions
  return word;
}

// ---- Launching ----

// Null without a driver. The library does not link to one, so that it loads anywhere.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(function);
}

template <class Arguments>
Failure launch(void (*kernel)(Arguments), Arguments arguments, dim3 grid, int threads, int shared_bytes,
               const Execution& execution) {
  constexpr int kDefaultSharedLimit = 48 << 10;
  // Going back by cudaSetDevice() would start a context on a GPU that the caller may never have used.
  static const auto get_context = driver_function<int(void**)>("cuCtxGetCurrent");
  static const auto set_context = driver_function<int(void*)>("cuCtxSetCurrent");
  void* callers_context = nullptr;
  int callers_device = 0;
  cudaError_t error = cudaGetDevice(&callers_device);
  const bool switches = error == cudaSuccess && get_context(&callers_context) == 0 &&
                        (callers_context == nullptr || callers_device != execution.device_index);
  if (switches) error = cudaSetDevice(execution.device_index);
  if (error == cudaSuccess && shared_bytes > kDefaultSharedLimit) {
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes);
  }
  if (error == cudaSuccess) {
    const auto stream = static_cast<cudaStream_t>(execution.context.stream);
    void* address = &arguments;
    error = cudaLaunchKernel(kernel, grid, dim3(threads), &address, shared_bytes, stream);
  }
  if (switches) set_context(callers_context);
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // it is reported here, and a later check must not find it
  thread_local std::array<char, 256> message;
  std::snprintf(message.data(), message.size(), "CUDA could not run on cuda:%d: %s (%s)",
                execution.device_index, cudaGetErrorString(error), cudaGetErrorName(error));
  return message.data();
}

}  // namespace gatequant::cuda
