#include "cpu/operands.h"

namespace gatequant::cpu {
namespace {

// Zeros follow, since stale subnormals would be slow.
const uint8_t* stage(const uint8_t* from, int64_t count, int64_t size, uint8_t* buffer) {
  if (from != buffer) std::copy_n(from, count * size, buffer);
  std::fill(buffer + count * size, buffer + kMinRun * size, 0);
  return buffer;
}

}  // namespace

Operands OperandReader::read(const Kernels& kernels, const Source& source, int64_t row, int64_t first,
                             int64_t count) {
  const int64_t size = byte_size(source.dtype);
  const uint8_t* line = source.x.line(row);
  Operands operands{nullptr, nullptr, nullptr, source.weight(row)};
  if (source.stage == Stage::kIdentity) {
    operands.gate = line + first * size;
  } else if (source.gate == GateSide::kInterleaved) {
    kernels.unzip(source.dtype, line + source.gate_col(first) * size, count, gate_.data(), up_.data());
    operands.gate = gate_.data();
    operands.up = up_.data();
  } else {
    operands.gate = line + source.gate_col(first) * size;
    operands.up = line + source.up_col(first) * size;
  }
  if (source.stage == Stage::kGluBackward) operands.grad = source.grad.line(row) + first * size;
  if (count < kMinRun) {
    operands.gate = stage(operands.gate, count, size, gate_.data());
    if (operands.up != nullptr) operands.up = stage(operands.up, count, size, up_.data());
    if (operands.grad != nullptr) operands.grad = stage(operands.grad, count, size, grad_.data());
  }
  return operands;
}

const float* OperandReader::read_factors(const float* factors, int64_t first, int64_t count) {
  if (factors == nullptr) return nullptr;
  if (count >= kMinRun) return factors + first;
  std::fill(std::copy_n(factors + first, count, factors_.begin()), factors_.end(), 0.0F);
  return factors_.data();
}

Prefetcher OperandReader::prefetcher(const Source& source, const Tile& tile) {
  const int64_t size = byte_size(source.dtype);
  const bool interleaved = source.gate == GateSide::kInterleaved;
  int64_t first = tile.col;
  int64_t count = tile.cols;
  if (source.stage == Stage::kGluBackward) {
    // Of a tile across both halves of the gradient, the part in the first.
    first = interleaved ? first / 2 : first % std::max<int64_t>(source.pairs(), 1);
    count = interleaved ? count / 2 : std::min(count, source.pairs() - first);
  }
  ByteRun* end = runs_.data();
  const auto add = [&](const uint8_t* line, int64_t col, int64_t cols) {
    *end++ = {line + col * size, line + (col + cols) * size};
  };
  for (int64_t row = tile.row; row < tile.row + std::min(tile.rows, kMaxStripRows); ++row) {
    const uint8_t* line = source.x.line(row);
    if (source.stage == Stage::kIdentity) {
      add(line, first, count);
    } else if (interleaved) {
      add(line, 2 * first, 2 * count);
    } else {
      add(line, first, count);
      add(line, source.pairs() + first, count);
    }
    if (source.stage == Stage::kGluBackward) add(source.grad.line(row), first, count);
  }
  return {runs_.data(), end};
}

}  // namespace gatequant::cpu
