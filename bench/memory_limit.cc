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

// Two streams in and one out, a few cache lines at a time.
void move_unit(const Half* from, Half* to, Traffic traffic) {
  constexpr int64_t kSteps = kValuesMovedAtOnce / (2 * cpu::kCacheLine);
  const Half* second = from + kSteps * 2 * traffic.reads;
  for (int64_t step = 0; step < kSteps; ++step) {
    Half mixed{};
    for (int64_t i = 0; i < traffic.reads; ++i, from += 2, second += 2) {
      mixed ^= from[0] ^ from[1] ^ second[0] ^ second[1];
    }
    for (int64_t i = 0; i < 4 * traffic.writes; ++i) put(to++, mixed);
  }
}

struct NoScratch {};

}  // namespace

void move_bytes(const uint8_t* from, uint8_t* to, int64_t values, Traffic traffic, int32_t workers) {
  const gq_context context{workers, nullptr, nullptr, nullptr};
  cpu::Workers(context, values)
      .run<NoScratch>(values / kValuesMovedAtOnce, [&](NoScratch&, cpu::UnitQueue& queue) {
        while (const std::optional<int64_t> unit = queue.take()) {
          move_unit(reinterpret_cast<const Half*>(from + *unit * kValuesMovedAtOnce * traffic.reads),
                    reinterpret_cast<Half*>(to + *unit * kValuesMovedAtOnce * traffic.writes), traffic);
        }
      });
}

}  // namespace gatequant::bench
