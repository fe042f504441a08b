// Makes a run of columns of the matrix that is quantized, from any source: as values or as keys.
#pragma once

#include "cpu/operands.h"
#include "numerics/row_sum.h"

namespace gatequant::cpu {

// A gate's gradient and its up's share their costly part. So where they lie in different halves of the
// result, runs are taken from the first `left_cols` columns, and each also makes the run that many columns
// further right.
inline int64_t left_cols(const Plan& plan) {
  if (plan.source.kind != SourceKind::kGluBackward || plan.source.interleaved()) return plan.cols;
  return lesser(pad_to(plan.source.pairs, kSwizzleLines), plan.cols);  // where a tile can start
}

// Each buffer may get kMinRun values too many.
struct SourceRun {
  Position first;
  int64_t count;
  RowBuffer to;
  Position later;  // to prefetch
  int64_t right_count = 0;
  RowBuffer right_to{};
  // If not null, the kSumLanes partial sums of the row weight's gradient. Runs must come left to right.
  float* weight_sums = nullptr;
};

class SourceRows {
 public:
  struct Scratch {
    OperandReader reader;
    // A pair's two gradients, from left to right, on their way to their places.
    alignas(kCacheLine) uint8_t gradients[2][kMaxRun * sizeof(float)];
    alignas(kCacheLine) uint16_t subnormal_keys[2][kMaxRun];
    alignas(kCacheLine) float weight_terms[kMaxRun];
  };

  SourceRows(const Kernels& kernels, const Plan& plan, bool as_keys, Scratch& scratch)
      : kernels_(kernels),
        source_(plan.source),
        scratch_(scratch),
        loop_(kernels.source_loop(source_)),
        left_cols_(left_cols(plan)),
        size_(as_keys ? 2 : byte_size(source_.dtype)),
        as_keys_(as_keys),
        with_subnormal_keys_(as_keys && source_.dtype == Dtype::kFloat32) {}

  void make(const SourceRun& run) const {
    if (source_.kind != SourceKind::kGluBackward) {
      loop_(source_.glu, scratch_.reader.read(kernels_, source_, run.first, run.count, run.later),
            std::max(run.count, kMinRun), {as_keys_, run.to, {}, nullptr});
    } else if (source_.interleaved()) {
      make_interleaved_gradients(run);
    } else {
      make_halved_gradients(run);
    }
  }

  // The input that make() leaves for others to prefetch.
  Prefetch deferred(Position later, int64_t count) const {
    if (source_.kind != SourceKind::kGluBackward || !source_.interleaved())
      return deferred_input(source_, later, count);
    Prefetch half = deferred_input(source_, {later.row, later.col / 2}, count / 2);
    half.bytes /= 2;
    return half;
  }

 private:
  RowBuffer gradient_buffer(int side) const {
    return {scratch_.gradients[side], scratch_.subnormal_keys[side]};
  }
  void make_interleaved_gradients(const SourceRun& run) const {
    const Position first{run.first.row, run.first.col / 2};
    const int64_t pairs = run.count / 2;
    const RowBuffer gate = gradient_buffer(0);
    const RowBuffer up = gradient_buffer(1);
    make_gradients(first, pairs, {run.later.row, run.later.col / 2}, gate, up);
    kernels_.zip(size_, gate.data, up.data, pairs, run.to.data);
    if (with_subnormal_keys_)
      kernels_.zip(2, gate.subnormal_keys, up.subnormal_keys, pairs, run.to.subnormal_keys);
    add_weight_terms(first.col, pairs, run.weight_sums);
  }

  // left_cols is the left half's width, rounded up. So the last run ends with the right half's first `shift`
  // columns, and each run on the right starts `shift` pairs further on than its left one.
  void make_halved_gradients(const SourceRun& run) const {
    const int64_t shift = left_cols_ - source_.pairs;
    const int64_t in_left_half = std::min(run.count, source_.pairs - run.first.col);
    const RowBuffer left = gradient_buffer(0);
    const RowBuffer right = gradient_buffer(1);
    if (shift == 0) {
      make_gradients(run.first, run.count, run.later, run.to, run.right_to);
    } else {
      make_gradients(run.first, run.right_count > 0 ? shift + run.right_count : in_left_half, run.later, left,
                     right);
      copy(left, 0, in_left_half, run.to, 0);
      copy(right, shift, run.right_count, run.right_to, 0);
    }
    add_weight_terms(run.first.col, in_left_half, run.weight_sums);
    if (in_left_half == run.count) return;
    if (run.first.col > 0) make_gradients({run.first.row, 0}, shift, {run.later.row, 0}, left, right);
    copy(right, 0, shift, run.to, in_left_half);
  }

  void make_gradients(Position first, int64_t pairs, Position later, RowBuffer left, RowBuffer right) const {
    if (source_.gate_side == GateSide::kRight) std::swap(left, right);
    loop_(source_.glu, scratch_.reader.read(kernels_, source_, first, pairs, later), std::max(pairs, kMinRun),
          {as_keys_, left, right, source_.row_weight != nullptr ? scratch_.weight_terms : nullptr});
  }

  void copy(RowBuffer from, int64_t first, int64_t count, RowBuffer to, int64_t at) const {
    if (count == 0) return;
    std::copy_n(from.data + first * size_, count * size_, to.data + at * size_);
    if (with_subnormal_keys_) std::copy_n(from.subnormal_keys + first, count, to.subnormal_keys + at);
  }

  void add_weight_terms(int64_t first_pair, int64_t count, float* sums) const {
    for (int64_t done = 0; sums != nullptr && done < count;) {
      const int64_t lane = (first_pair + done) % kSumLanes;
      const int64_t run = std::min(count - done, kSumLanes - lane);
      kernels_.add(scratch_.weight_terms + done, run, sums + lane);
      done += run;
    }
  }

  const Kernels& kernels_;
  const Source& source_;
  Scratch& scratch_;
  SourceLoop loop_;
  int64_t left_cols_;
  int64_t size_;  // of a value or a key
  bool as_keys_;
  bool with_subnormal_keys_;
};

}  // namespace gatequant::cpu
