// The AVX-512 instructions that LLVM has no plain form for, under the names that lower.sh gives them.
// A kernel that needs another one fails to link, with its name.
#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <type_traits>

namespace gatequant::test {

using U8 = uint8_t __attribute__((vector_size(64)));
using I8 = int8_t __attribute__((vector_size(64)));
using U16 = uint16_t __attribute__((vector_size(64)));
using I16 = int16_t __attribute__((vector_size(64)));
using U32 = uint32_t __attribute__((vector_size(64)));
using I32 = int32_t __attribute__((vector_size(64)));
using U64 = uint64_t __attribute__((vector_size(64)));
using F32 = float __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));
// LLVM returns a 16-lane mask as 16 bytes where there are no mask registers.
using Flags = int8_t __attribute__((vector_size(16)));

namespace {

template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
constexpr unsigned kLanes = sizeof(V) / sizeof(Lane<V>);

template <class V, class Compute>
V each(Compute compute) {
  Lane<V> lanes[kLanes<V>];
  for (unsigned i = 0; i < kLanes<V>; ++i) lanes[i] = compute(i);
  return std::bit_cast<V>(lanes);
}

template <class V>
V masked(uint32_t mask, V chosen, V kept) {
  return each<V>([&](unsigned i) { return (mask >> i & 1) != 0 ? chosen[i] : kept[i]; });
}

template <class V, class Indices>
V permute(V low, Indices indices, V high) {
  const V both[] = {low, high};
  const auto table = std::bit_cast<std::array<Lane<V>, 2 * kLanes<V>>>(both);
  return each<V>([&](unsigned i) { return table[indices[i] % table.size()]; });
}

// Each 128-bit block takes a's lanes, then b's.
template <class To, class From>
To pack(From a, From b) {
  using Limits = std::numeric_limits<Lane<To>>;
  constexpr unsigned kPerBlock = kLanes<From> / 4;
  return each<To>([&](unsigned i) {
    const unsigned from = i / (2 * kPerBlock) * kPerBlock + i % kPerBlock;
    return std::clamp<int>(i / kPerBlock % 2 == 0 ? a[from] : b[from], Limits::min(), Limits::max());
  });
}

template <class V>
V ternary_logic(V a, V b, V c, int table) {
  V result{};
  for (int row = 0; row < 8; ++row) {
    if ((table >> row & 1) == 0) continue;
    result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
  }
  return result;
}

bool is_signaling(float v) { return std::isnan(v) && (std::bit_cast<uint32_t>(v) & 0x400000) == 0; }
float quieted(float v) { return std::bit_cast<float>(std::bit_cast<uint32_t>(v) | 0x400000); }

void require(bool emulated) {
  if (!emulated) std::abort();
}

}  // namespace

#define GQ_INSTRUCTION(Result, symbol, name, ...)   \
  Result name(__VA_ARGS__) asm("emulated." symbol); \
  Result name(__VA_ARGS__)

GQ_INSTRUCTION(U8, "permvar.qi.512", vpermb, U8 a, U8 index) { return permute(a, index, a); }
GQ_INSTRUCTION(U16, "permvar.hi.512", vpermw, U16 a, U16 index) { return permute(a, index, a); }
GQ_INSTRUCTION(U32, "permvar.si.512", vpermd, U32 a, U32 index) { return permute(a, index, a); }
GQ_INSTRUCTION(U64, "permvar.di.512", vpermq, U64 a, U64 index) { return permute(a, index, a); }
GQ_INSTRUCTION(F32, "permvar.sf.512", vpermps, F32 a, U32 index) { return permute(a, index, a); }
GQ_INSTRUCTION(U8, "vpermi2var.qi.512", vpermi2b, U8 a, U8 index, U8 b) { return permute(a, index, b); }
GQ_INSTRUCTION(U16, "vpermi2var.hi.512", vpermi2w, U16 a, U16 index, U16 b) { return permute(a, index, b); }
GQ_INSTRUCTION(U32, "vpermi2var.d.512", vpermi2d, U32 a, U32 index, U32 b) { return permute(a, index, b); }
GQ_INSTRUCTION(U64, "vpermi2var.q.512", vpermi2q, U64 a, U64 index, U64 b) { return permute(a, index, b); }
GQ_INSTRUCTION(F32, "vpermi2var.ps.512", vpermi2ps, F32 a, U32 index, F32 b) { return permute(a, index, b); }

GQ_INSTRUCTION(I8, "packsswb.512", vpacksswb, I16 a, I16 b) { return pack<I8>(a, b); }
GQ_INSTRUCTION(U8, "packuswb.512", vpackuswb, I16 a, I16 b) { return pack<U8>(a, b); }
GQ_INSTRUCTION(I16, "packssdw.512", vpackssdw, I32 a, I32 b) { return pack<I16>(a, b); }
GQ_INSTRUCTION(U16, "packusdw.512", vpackusdw, I32 a, I32 b) { return pack<U16>(a, b); }

GQ_INSTRUCTION(U32, "pternlog.d.512", vpternlogd, U32 a, U32 b, U32 c, int table) {
  return ternary_logic(a, b, c, table);
}
GQ_INSTRUCTION(U64, "pternlog.q.512", vpternlogq, U64 a, U64 b, U64 c, int table) {
  return ternary_logic(a, b, c, table);
}

GQ_INSTRUCTION(U8, "pshuf.b.512", vpshufb, U8 table, I8 index) {
  return each<U8>([&](unsigned i) { return index[i] < 0 ? 0 : table[(i & 48) | (index[i] & 15)]; });
}

GQ_INSTRUCTION(U8, "vgf2p8affineqb.512", vgf2p8affineqb, U8 v, U8 matrices, uint32_t flip) {
  return each<U8>([&](unsigned i) {
    uint32_t result = flip;
    for (unsigned bit = 0; bit < 8; ++bit) result ^= __builtin_parity(matrices[(i | 7) - bit] & v[i]) << bit;
    return result;
  });
}

GQ_INSTRUCTION(U16, "pavg.w.512", vpavgw, U16 a, U16 b) {
  return each<U16>([&](unsigned i) { return (a[i] + b[i] + 1) / 2; });
}

GQ_INSTRUCTION(F32, "min.ps.512", vminps, F32 a, F32 b) { return a < b ? a : b; }
GQ_INSTRUCTION(F32, "max.ps.512", vmaxps, F32 a, F32 b) { return a > b ? a : b; }

// Mode 2: the smaller magnitude, with a's sign. A quiet NaN loses to a number.
GQ_INSTRUCTION(F32, "mask.range.ps.512", vrangeps, F32 a, F32 b, int mode, F32 kept, uint32_t mask) {
  require(mode == 2);
  const auto smaller = [&](unsigned i) {
    if (is_signaling(a[i]) || is_signaling(b[i])) return quieted(is_signaling(a[i]) ? a[i] : b[i]);
    return std::copysign(std::isnan(b[i]) || std::abs(a[i]) <= std::abs(b[i]) ? a[i] : b[i], a[i]);
  };
  return masked(mask, each<F32>(smaller), kept);
}

GQ_INSTRUCTION(Flags, "fpclass.ps.512", vfpclassps, F32 a, int classes) {
  return each<Flags>([&](unsigned i) {
    const float v = a[i];
    int found = (std::isnormal(v) ? 0 : 32) | (v < 0 ? 64 : 0);
    if (v == 0) found = std::signbit(v) ? 4 : 2;
    if (std::isinf(v)) found = v < 0 ? 16 : 8;
    if (std::isnan(v)) found = is_signaling(v) ? 128 : 1;
    return (found & classes) != 0 ? -1 : 0;
  });
}

GQ_INSTRUCTION(I32, "mask.cvtps2dq.512", vcvtps2dq, F32 a, I32 kept, uint32_t mask, int rounding) {
  require(rounding == _MM_FROUND_CUR_DIRECTION);
  return masked(mask, each<I32>([&](unsigned i) { return _mm_cvtss_si32(_mm_set_ss(a[i])); }), kept);
}

GQ_INSTRUCTION(Halves, "mask.vcvtps2ph.512", vcvtps2ph, F32 a, int rounding, Halves kept, uint32_t mask) {
  require((rounding & 7) == _MM_FROUND_TO_NEAREST_INT);
  const auto narrow = [&](unsigned i) { return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(a[i]), 0), 0); };
  return masked(mask, each<Halves>(narrow), kept);
}

}  // namespace gatequant::test
