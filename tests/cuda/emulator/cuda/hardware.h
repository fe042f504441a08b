// Stands in for src/cuda/hardware.h, and for the built-ins that CUDA's headers lack under a host compiler.
// Where the hardware may give any NaN, this gives one that the library never writes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>

#include "cuda/device_limits.h"
#include "emulator.h"
#include "plan/backend.h"

#define GQ_DEVICE inline
#define GQ_INLINED
#define GQ_COLD inline
#define GQ_KERNEL(threads, blocks) inline
#undef __grid_constant__
#define __grid_constant__

namespace gatequant::cuda {

// ---- CUDA's built-ins ----

using Site = std::source_location;
using std::isinf;
using std::isnan;

inline const uint3& threadIdx = emulator::position.thread;
inline const uint3& blockIdx = emulator::position.block;
inline const dim3& blockDim = emulator::position.block_size;
inline const dim3& gridDim = emulator::position.grid_size;

inline void __syncwarp(Site site = Site::current()) { emulator::barrier(emulator::Scope::kWarp, site); }
inline void __syncthreads(Site site = Site::current()) { emulator::barrier(emulator::Scope::kBlock, site); }

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int distance, Site site = Site::current()) {
  if (mask != kWholeWarp) emulator::fault("only whole warps can shuffle here");
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return bit_cast<T>(static_cast<Bits>(emulator::shuffle_xor(bit_cast<Bits>(value), distance, site)));
}

inline bool __any_sync(uint32_t mask, bool vote, Site site = Site::current()) {
  if (mask != kWholeWarp) emulator::fault("only whole warps can vote here");
  return emulator::any_in_warp(vote, site);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline float __fmul_rd(float a, float b) {
  const double exact = double{a} * b;
  const auto nearest = static_cast<float>(exact);
  return nearest > exact ? std::nextafter(nearest, -INFINITY) : nearest;
}

inline __half2 __hfma2(const __half2& a, const __half2& b, const __half2& c) {
  const auto fused = [](float x, float y, float z) { return __double2half(double{x} * y + z); };
  return {fused(a.x, b.x, c.x), fused(a.y, b.y, c.y)};
}

// ---- Memory ----

inline void check_alignment(const void* at, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(at) % alignment != 0) emulator::fault("misaligned address");
}

template <class T>
T load(const void* at) {
  check_alignment(at, alignof(T));
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void store(void* at, T value) {
  check_alignment(at, alignof(T));
  std::memcpy(at, &value, sizeof value);
}

template <class T>
T& shared_memory() {
  return *static_cast<T*>(emulator::shared_memory());
}

template <int kBytes>
void start_copy(void* to, const void* from) {
  check_alignment(to, kBytes);
  check_alignment(from, kBytes);
  emulator::start_copy(to, from, kBytes);
}

using emulator::finish_copies;

inline void raise_to(void* at, uint32_t value) { store(at, greater(load<uint32_t>(at), value)); }

// ---- Arithmetic ----

inline float reciprocal(float value) {
  if (value == INFINITY || value < 0x1p-126F) return NAN;
  return value > 0x1p126F ? 0 : 1 / value;
}

inline float clamp_magnitude(float value, float bound) {
  return std::copysign(std::fmin(std::fabs(value), bound), value);
}

template <class Pair>
uint32_t larger_pair(uint32_t a, uint32_t b) {
  const auto larger = __hmax2_nan(__habs2(bit_cast<Pair>(a)), __habs2(bit_cast<Pair>(b)));
  return bit_cast<uint32_t>(larger) | ((a ^ b) & 0x80008000);
}

inline void keep_in_register(float& /*value*/) {}

inline uint32_t to_int8(float a, float b, float c, float d) {
  const auto byte = [](float value) -> uint32_t {
    return isnan(value) ? 0 : std::lrint(std::fmin(std::fmax(value, -128.0F), 127.0F)) & 0xFF;
  };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline bool converts_to_fp8() { return emulator::settings.converts_to_fp8; }

inline uint32_t to_fp8(__nv_fp8_interpretation_t format, float a, float b, float c, float d) {
  const auto byte = [format](float value) -> uint32_t {
    return isnan(value) ? 0xFF : __nv_cvt_float_to_fp8(value, __NV_SATFINITE, format);
  };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

// ---- Launching ----

template <class Arguments>
Failure launch(void (*kernel)(Arguments), Arguments arguments, dim3 grid, int threads, int shared_bytes,
               const Execution& /*execution*/) {
  return emulator::run([&] { kernel(arguments); }, grid, threads, shared_bytes);
}

}  // namespace gatequant::cuda
