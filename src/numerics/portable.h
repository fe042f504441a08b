// What host and device code both need from the language.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define GQ_HD __host__ __device__ __forceinline__
// Before a template that may be given a host-only or a device-only function.
#define GQ_EITHER_SIDE _Pragma("nv_exec_check_disable")
#define GQ_UNROLL _Pragma("unroll")
#else
#define GQ_HD inline
#define GQ_UNROLL _Pragma("GCC unroll 16")
#define GQ_EITHER_SIDE
#endif

namespace gatequant {

template <auto kValue>
inline constexpr std::integral_constant<decltype(kValue), kValue> constant{};

template <class To, class From>
GQ_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  // The casts are for CUDA's pairs of halves, which are plain data with a copy constructor.
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

template <class T>
GQ_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
GQ_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// `Int` may be a symbolic size; see ops/shapes.h.
template <class Int>
GQ_HD constexpr Int ceil_div(Int n, int64_t step) {
  return (n + (step - 1)) / step;
}

template <class Int>
GQ_HD constexpr Int round_up(Int n, int64_t step) {
  return ceil_div(n, step) * step;
}

}  // namespace gatequant
