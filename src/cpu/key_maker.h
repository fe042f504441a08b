// Makes the keys of a run of columns, from any source.
#pragma once

#include "cpu/operands.h"

namespace gatequant::cpu {

struct KeyScratch {
  OperandReader reader;
  // The two gradients of an interleaved x, before they are zipped: keys, then lifted keys.
  alignas(kCacheLine) uint16_t gradients[2][2][kMaxRun / 2];
  alignas(kCacheLine) float weight_terms[kMaxRun];
};

class KeyMaker {
 public:
  KeyMaker(const Kernels& kernels, const Source& source);

  // May write kMinRun keys past the run. Where `weight_sums` is not null, it adds the run's terms of the
  // row weight's gradient to those kSumLanes partial sums; runs must then come from left to right.
  void make(KeyScratch& scratch, int64_t row, int64_t col, int64_t count, KeyRow out, float* weight_sums,
            Prefetcher& prefetcher) const;

 private:
  void make_gradients(KeyScratch& scratch, int64_t row, int64_t col, int64_t count, KeyRow out,
                      float* weight_sums, Prefetcher& prefetcher) const;
  void add_weight_terms(const float* terms, int64_t first_pair, int64_t count, float* sums) const;

  const Kernels& kernels_;
  const Source& source_;
  KeysLoop loop_;  // of a backward call, the gate's
  KeysLoop up_loop_;
};

}  // namespace gatequant::cpu
