// Makes the keys of a run of columns, from any source.
#pragma once

#include "cpu/operands.h"

namespace gatequant::cpu {

struct KeyScratch {
  OperandReader reader;
  // A pair's two gradients, from left to right, on their way to their places: keys, then lifted keys.
  alignas(kCacheLine) uint16_t gradients[2][2][kMaxRun];
  alignas(kCacheLine) float weight_terms[kMaxRun];
};

// Positions are in the matrix that is quantized. Each KeyRow may get kMinRun keys too many.
struct KeyRun {
  Position first;
  int64_t count;
  KeyRow keys;
  Position later;  // to prefetch
  // See KeyMaker::lead_cols().
  int64_t twin_count;
  KeyRow twin_keys;
  // If not null, the kSumLanes partial sums of the row weight's gradient. Runs must come left to right.
  float* weight_sums;
};

class KeyMaker {
 public:
  KeyMaker(const Kernels& kernels, const Source& source);

  // The columns that runs are taken from. A gate's gradient and its up's share their costly part, so where
  // they lie in different halves, each run comes with a twin that starts this many columns further on.
  int64_t lead_cols() const { return lead_cols_; }

  void make(KeyScratch& scratch, const KeyRun& run) const;
  // The input that make() leaves for others to prefetch.
  Prefetch deferred(Position later, int64_t count) const;

 private:
  void make_interleaved_gradients(KeyScratch& scratch, const KeyRun& run) const;
  void make_halved_gradients(KeyScratch& scratch, const KeyRun& run) const;
  void make_gradients(KeyScratch& scratch, Position first, int64_t pairs, Position later, KeyRow left,
                      KeyRow right) const;
  void copy(KeyRow from, int64_t first, int64_t count, KeyRow to, int64_t at) const;
  void add_weight_terms(const float* terms, int64_t first_pair, int64_t count, float* sums) const;

  const Kernels& kernels_;
  const Source& source_;
  KeysLoop loop_;
  int64_t lead_cols_;
};

}  // namespace gatequant::cpu
