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
  const InLines lines = source.kind == SourceKind::kMatrix || source.interleaved() ? source.gate : source.up;
  const int64_t col = source.interleaved() ? 2 * later.col + count : later.col;
  return {{lines.line(later.row) + col * size, lines.pitch}, kStepValues * size};
}

Operands OperandReader::read(const Kernels& kernels, const Source& source, Position first, int64_t count,
                             Position later) {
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

const float* OperandReader::read_factors(const float* factors, int64_t first, int64_t count) {
  if (factors == nullptr) return nullptr;
  if (count >= kMinRun) return factors + first;
  std::fill(std::copy_n(factors + first, count, factors_.begin()), factors_.end(), 0.0F);
  return factors_.data();
}

}  // namespace gatequant::cpu
