// torch's names for the library's dtypes.
#pragma once

#include <array>

#include "common/host.h"

namespace gatequant::bindings::torch {

struct DtypeEntry {
  gq_dtype code;
  const char* name;
};

// Those with negative codes are here to be named in error messages.
inline constexpr auto kDtypes = std::to_array<DtypeEntry>({
    {GQ_BFLOAT16, "bfloat16"},
    {GQ_FLOAT16, "float16"},
    {GQ_FLOAT32, "float32"},
    {GQ_E8M0, "float8_e8m0fnu"},
    {GQ_E4M3, "float8_e4m3fn"},
    {GQ_E5M2, "float8_e5m2"},
    {GQ_E2M1, "float4_e2m1fn_x2"},
    {kUint8, "uint8"},
    {GQ_E1M2, "uint8"},
    {GQ_INT8, "int8"},
    {GQ_INT32, "int32"},
    {GQ_INT64, "int64"},
    {kUint8 - 1, "float64"},
    {kUint8 - 2, "bool"},
    {kUint8 - 3, "int16"},
    {kUint8 - 4, "uint16"},
    {kUint8 - 5, "uint32"},
    {kUint8 - 6, "uint64"},
    {kUint8 - 7, "complex64"},
    {kUint8 - 8, "complex128"},
    {kUint8 - 9, "float8_e4m3fnuz"},
    {kUint8 - 10, "float8_e5m2fnuz"},
});

inline constexpr DtypeEntry kOtherDtype{kUint8 - 11, "unknown to gatequant"};

}  // namespace gatequant::bindings::torch
