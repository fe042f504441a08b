// Makes a run of columns of the matrix that is quantized, from any source: as values or as keys.
#pragma once

#include "cpu/operands.h"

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

  SourceRows(const Kernels& kernels, const Plan& plan, bool as_keys, Scratch& scratch);

  void make(const SourceRun& run) const;
  // The input that make() leaves for others to prefetch.
  Prefetch deferred(Position later, int64_t count) const;

 private:
  RowBuffer gradient_buffer(int side) const {
    return {scratch_.gradients[side], scratch_.subnormal_keys[side]};
  }
  void make_interleaved_gradients(const SourceRun& run) const;
  void make_halved_gradients(const SourceRun& run) const;
  void make_gradients(Position first, int64_t pairs, Position later, RowBuffer left, RowBuffer right) const;
  void copy(RowBuffer from, int64_t first, int64_t count, RowBuffer to, int64_t at) const;
  void add_weight_terms(int64_t first_pair, int64_t count, float* sums) const;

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
