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

// Positions are in the matrix that is quantized.
struct KeyRun {
  Position first;
  int64_t count;
  Position later;  // to prefetch
  // May get kMinRun keys too many.
  uint16_t* keys;
  uint16_t* lifted;
  // If not null, the kSumLanes partial sums of the row weight's gradient. Runs must come left to right.
  float* weight_sums;
};

class KeyMaker {
 public:
  KeyMaker(const Kernels& kernels, const Source& source);

  void make(KeyScratch& scratch, const KeyRun& run) const;
  // The input that make() leaves for others to prefetch.
  Prefetch deferred(Position later, int64_t count) const;

 private:
  void make_interleaved_gradients(KeyScratch& scratch, const KeyRun& run) const;
  void make_halved_gradients(KeyScratch& scratch, const KeyRun& run) const;
  void add_weight_terms(const float* terms, int64_t first_pair, int64_t count, float* sums) const;

  const Kernels& kernels_;
  const Source& source_;
  KeysLoop loop_;  // of a backward call, the gate's
  KeysLoop up_loop_;
};

}  // namespace gatequant::cpu
