#include "cpu/operands.h"

#include <algorithm>

namespace gatequant::cpu {
namespace {

// Zeros follow, since stale subnormals would be slow.
void stage(Stream& stream, int64_t count, int64_t size, uint8_t* buffer) {
  if (stream.now == nullptr) return;
  if (stream.now != buffer) std::copy_n(stream.now, count * size, buffer);
  std::fill(buffer + count * size, buffer + kMinRun * size, 0);
  stream.now = buffer;
}

}  // namespace

Prefetch deferred_input(const Source& source, Position later, int64_t count) {
  const int64_t size = byte_size(source.dtype);
  int64_t col = later.col;
  if (source.stage != Stage::kIdentity) {
    col = source.gate == GateSide::kInterleaved ? 2 * col + count : source.up_col(col);
  }
  return {{source.x.line(std::min(later.row, source.rows - 1)) + col * size, source.x.pitch},
          kStepValues * size};
}

Operands OperandReader::read(const Kernels& kernels, const Source& source, Position first, int64_t count,
                             Position later) {
  const int64_t size = byte_size(source.dtype);
  later.row = std::min(later.row, source.rows - 1);
  const auto stream = [&](InLines lines, int64_t col, int64_t later_col) {
    return Stream{lines.line(first.row) + col * size, lines.line(later.row) + later_col * size};
  };
  Operands operands{.gate = {}, .up = {}, .grad = {}, .weight = source.weight(first.row)};
  if (source.stage == Stage::kIdentity) {
    operands.gate = stream(source.x, first.col, later.col);
  } else if (source.gate == GateSide::kInterleaved) {
    const Stream pairs = stream(source.x, 2 * first.col, 2 * later.col);
    kernels.unzip(source.dtype, pairs.now, count, gate_.data(), up_.data());
    operands.gate = {gate_.data(), pairs.later};
    operands.up = {up_.data(), pairs.later + count * size};
  } else {
    operands.gate = stream(source.x, source.gate_col(first.col), source.gate_col(later.col));
    operands.up = stream(source.x, source.up_col(first.col), source.up_col(later.col));
  }
  if (source.stage == Stage::kGluBackward) operands.grad = stream(source.grad, first.col, later.col);
  if (count < kMinRun) {
    stage(operands.gate, count, size, gate_.data());
    stage(operands.up, count, size, up_.data());
    stage(operands.grad, count, size, grad_.data());
  }
  return operands;
}

const float* OperandReader::read_factors(const float* factors, int64_t first, int64_t count) {
  if (factors == nullptr) return nullptr;
  if (count >= kMinRun) return factors + first;
  std::fill(std::copy_n(factors + first, count, factors_.begin()), factors_.end(), 0.0F);
  return factors_.data();
}

}  // namespace gatequant::cpu
