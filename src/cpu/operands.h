// Finds the inputs of a run of columns, in the form that the vector loops take.
#pragma once

#include <algorithm>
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
inline Prefetch deferred_input(const Source& source, Position later, int64_t count) {
  const int64_t size = byte_size(source.dtype);
  const InLines lines = source.kind == SourceKind::kMatrix || source.interleaved() ? source.gate : source.up;
  const int64_t col = source.interleaved() ? 2 * later.col + count : later.col;
  return {{lines.line(later.row) + col * size, lines.pitch}, kStepValues * size};
}

class OperandReader {
 public:
  // The `count` pairs from `first` on, which can be read for kMinRun at least. As many from `later` on
  // will be prefetched; their row must exist, but they need not.
  Operands read(const Kernels& kernels, const Source& source, Position first, int64_t count, Position later) {
    const int64_t size = byte_size(source.dtype);
    const auto stream = [&](InLines lines, int64_t step) {
      return Stream{lines.line(first.row) + first.col * step, lines.line(later.row) + later.col * step};
    };
    Operands operands{
        .gate = stream(source.gate, size), .up = {}, .grad = {}, .weight = source.weight(first.row)};
    if (source.interleaved()) {
      const Stream pairs = stream(source.gate, 2 * size);
      kernels.unzip(source.dtype, pairs.now, count, gate_.data(), up_.data());
      operands.gate = {gate_.data(), pairs.later};
      operands.up = {up_.data(), pairs.later + count * size};
    } else if (source.kind != SourceKind::kMatrix) {
      operands.up = stream(source.up, size);
    }
    if (source.kind == SourceKind::kGluBackward) operands.grad = stream(source.grad, size);
    if (count < kMinRun) {
      stage(operands.gate, count, size, gate_.data());
      stage(operands.up, count, size, up_.data());
      stage(operands.grad, count, size, grad_.data());
    }
    return operands;
  }

  // The same for a call's column factors.
  const float* read_factors(const float* factors, int64_t first, int64_t count) {
    if (count >= kMinRun) return factors + first;
    std::fill(std::copy_n(factors + first, count, factors_.begin()), factors_.end(), 0.0F);
    return factors_.data();
  }

 private:
  // Zeros follow, since stale subnormals would be slow.
  static void stage(Stream& stream, int64_t count, int64_t size, uint8_t* buffer) {
    if (stream.now == nullptr) return;
    if (stream.now != buffer) std::copy_n(stream.now, count * size, buffer);
    std::fill(buffer + count * size, buffer + kMinRun * size, 0);
    stream.now = buffer;
  }

  template <int64_t kValues>
  using Buffer = std::array<uint8_t, kValues * sizeof(float)>;

  alignas(kCacheLine) Buffer<kMaxRun> gate_;
  alignas(kCacheLine) Buffer<kMaxRun> up_;
  alignas(kCacheLine) Buffer<kMinRun> grad_;
  alignas(kCacheLine) std::array<float, kMinRun> factors_;
};

}  // namespace gatequant::cpu
