// torch's names for the library's dtypes.
#pragma once

#include <algorithm>
#include <array>

#include "common/host.h"

namespace gatequant::bindings::torch {

struct DtypeEntry {
  gq_dtype code;
  const char* name;
};

// The foreign ones are here to be named in error messages.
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
    {kForeign, "float64"},
    {kForeign, "bool"},
    {kForeign, "int16"},
    {kForeign, "uint16"},
    {kForeign, "uint32"},
    {kForeign, "uint64"},
    {kForeign, "complex64"},
    {kForeign, "complex128"},
    {kForeign, "float8_e4m3fnuz"},
    {kForeign, "float8_e5m2fnuz"},
});

inline size_t dtype_index(gq_dtype code) {
  return static_cast<size_t>(std::ranges::find(kDtypes, code, &DtypeEntry::code) - kDtypes.begin());
}

}  // namespace gatequant::bindings::torch
