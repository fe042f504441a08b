// What every quantizing kernel is given: a plan, with what the host can work out once for all threads.
#pragma once

#include "cuda/codes.h"

namespace gatequant::cuda {

struct Job {
  Plan plan;
  uint32_t scale_carry;
  int emax;
  Fp4Encoding fp4;
  int64_t bands;
  int64_t tiles;        // across a band
  int64_t tiled_cols;   // what they cover: the pairs, or with split_halves the columns
  int64_t kept_cols;    // see whole_row_kernel()
  int sum_tasks;        // for a band's row_weight_grad
  bool split_halves;    // see make_gradients()
  bool aligned_inputs;  // whether every line starts on a wide boundary
  bool aligned_codes;
  bool plain_swiglu;  // unmodified, and not interleaved
};

}  // namespace gatequant::cuda
