// Finds the inputs of a run of columns, in the form that the vector loops take.
#pragma once

#include <array>

#include "cpu/tiles.h"

namespace gatequant::cpu {

// The most columns that are read, and the most rows that are prefetched, at a time.
inline constexpr int64_t kMaxRun = 2048;
inline constexpr int64_t kMaxStripRows = kBlock;

class OperandReader {
 public:
  // `count` pairs (or plain values) from `first` on. The result can be read for kMinRun at least.
  Operands read(const Kernels& kernels, const Source& source, int64_t row, int64_t first, int64_t count);
  // The same for a call's float32 vector, which may be null.
  const float* read_factors(const float* factors, int64_t first, int64_t count);

  // Over the inputs of a tile of the result. It is good until the next call.
  Prefetcher prefetcher(const Source& source, const Tile& tile);

 private:
  template <int64_t kValues>
  using Buffer = std::array<uint8_t, kValues * sizeof(float)>;

  alignas(kCacheLine) Buffer<kMaxRun> gate_;
  alignas(kCacheLine) Buffer<kMaxRun> up_;
  alignas(kCacheLine) Buffer<kMinRun> grad_;
  alignas(kCacheLine) std::array<float, kMinRun> factors_;
  std::array<ByteRun, 3 * kMaxStripRows> runs_;
};

}  // namespace gatequant::cpu
