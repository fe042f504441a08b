#include "memory_limit.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

#include "cpu/workers.h"

namespace gatequant::bench {
namespace {

using Half = long long __attribute__((vector_size(32)));  // NOLINT(google-runtime-int): as __m256i

void put(Half* to, Half value) {
#ifdef __AVX__
  _mm256_stream_si256(to, value);
#else
  *to = value;
#endif
}

struct NoScratch {};

}  // namespace

int64_t move_bytes(const uint8_t* from, uint8_t* to, int64_t lines, int32_t workers) {
  constexpr int64_t kRow = 256;  // halves of a line: a row of 8192 values
  const int64_t rows = 2 * lines / kRow;
  const gq_context context{workers, nullptr, nullptr, nullptr};
  cpu::Kernels kernels{};
  kernels.finish_streaming = [] { __sync_synchronize(); };
  const int64_t share = 64;
  cpu::Workers(context, lines * cpu::kCacheLine)
      .run<NoScratch>(kernels, rows / share, [&](NoScratch&, int64_t unit) {
        for (int64_t row = unit * share; row < (unit + 1) * share; ++row) {
          const Half* gate = reinterpret_cast<const Half*>(from) + row * 4 * kRow;
          const Half* up = gate + 2 * kRow;
          Half* first = reinterpret_cast<Half*>(to) + row * kRow;
          Half* second = first + rows * kRow;
          for (int64_t i = 0; i < kRow; i += 2) {
            put(first + i, gate[2 * i] ^ up[2 * i]);
            put(first + i + 1, gate[2 * i + 1] ^ up[2 * i + 1]);
            put(second + i, gate[2 * i + 2] ^ up[2 * i + 2]);
            put(second + i + 1, gate[2 * i + 3] ^ up[2 * i + 3]);
          }
        }
      });
  return rows / share * share * kRow * 6 * int64_t{sizeof(Half)};
}

}  // namespace gatequant::bench
