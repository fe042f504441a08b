// Finds the inputs of a run of columns, in the form that the vector loops take.
#pragma once

#include <array>

#include "cpu/kernels.h"

namespace gatequant::cpu {

// How many values ahead of the loops to prefetch.
inline constexpr int64_t kLookahead = 2048;

// A row, and a pair (or plain value) along it.
struct Position {
  int64_t row;
  int64_t col;
};

// Where the input that the encoding loops prefetch has `count` pairs from `later` on; see Prefetch.
Prefetch deferred_input(const Source& source, Position later, int64_t count);

class OperandReader {
 public:
  // The `count` pairs from `first` on, which can be read for kMinRun at least. As many from `later` on
  // will be prefetched; their row must exist, but they need not.
  Operands read(const Kernels& kernels, const Source& source, Position first, int64_t count, Position later);
  // The same for a call's float32 vector, which may be null.
  const float* read_factors(const float* factors, int64_t first, int64_t count);

 private:
  template <int64_t kValues>
  using Buffer = std::array<uint8_t, kValues * sizeof(float)>;

  alignas(kCacheLine) Buffer<kMaxRun> gate_;
  alignas(kCacheLine) Buffer<kMaxRun> up_;
  alignas(kCacheLine) Buffer<kMinRun> grad_;
  alignas(kCacheLine) std::array<float, kMinRun> factors_;
};

}  // namespace gatequant::cpu
