// What every quantizing kernel is given: a plan, with what the host can work out once for all threads.
#pragma once

#include "cuda/codes.h"

namespace gatequant::cuda {

struct Job {
  Plan plan;
  uint32_t scale_carry;
  int emax;
  Grid grid;
  Fp4Encoding fp4;
  Element encoder;  // encoder_for() the element
  int band_shift;   // a band has 2^band_shift rows
  int64_t bands;
  int64_t tiles;        // across a band
  int64_t tiled_cols;   // what they cover: the pairs, or with split_halves the columns
  int64_t kept_cols;    // see whole_row_kernel()
  int sum_tasks;        // for a band's row_weight_grad
  bool split_halves;    // see make_gradients()
  bool aligned_inputs;  // whether every line starts on a wide boundary
  bool aligned_codes;
  bool plain_swiglu;  // unmodified, and not interleaved
  bool has_gaps;      // whether any output byte may belong to no tile
  bool keeps_band;    // see run_band()
  bool searches;
  bool measures;  // this launch only finds the amaxes of two-level scales

  GQ_DEVICE float float_scale(uint32_t amax) const {
    return scalar::float_scale(grid, plan.scheme.rounds_scale_up, bit_cast<float>(amax));
  }
};

}  // namespace gatequant::cuda
