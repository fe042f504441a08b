// The general kernel has an instance for each of its commonest uses. That instance works on a copy of the job
// in which the use's settings are constants, so the compiler drops the other branches.
#pragma once

#include "cuda/job.h"
#include "cuda/tile.h"

namespace gatequant::cuda {

enum class Use : uint8_t { kAny, kNvfp4, kFp8Block, kFakeQuant };

// Calls set(field, value) for each field of the job that a use fixes, or narrows down.
GQ_EITHER_SIDE template <Use kUse, class Set>
GQ_HD void for_each_setting(Job& job, Set set) {
  constexpr bool kFake = kUse == Use::kFakeQuant;
  Plan& plan = job.plan;
  Scheme& scheme = plan.scheme;
  const bool plain = kFake || plan.source.kind == SourceKind::kMatrix;
  set(plan.source.kind, plain ? SourceKind::kMatrix : SourceKind::kGlu);
  set(scheme.rounding, Rounding::kRint);
  set(job.fp4.down, false);
  set(job.searches, false);
  set(plan.row.axis, Axis::kRow);
  set(plan.col.axis, Axis::kCol);
  set(plan.row.column_major, false);
  set(plan.row.hadamard, false);
  set(plan.col.hadamard, false);
  set(plan.row.as_values, kFake);
  set(plan.col.as_values, kFake);
  if constexpr (kUse == Use::kFp8Block) {
    set(job.encoder, Element::kE4M3);
    set(scheme.scale, ScaleKind::kFloat);
    set(scheme.block, kFloatBlock);
    set(job.measures, false);
  } else {
    const bool two_level = !kFake || scheme.scale == ScaleKind::kTwoLevel;
    if (kFake) set(plan.col.column_major, false);
    if (!kFake) set(job.encoder, Element::kE2M1);
    set(scheme.scale, two_level ? ScaleKind::kTwoLevel : ScaleKind::kPowerOfTwo);
    set(scheme.block, two_level ? kTwoLevelBlock : kMxBlock);
    set(scheme.square, false);
    set(plan.row.one_per_square, false);
    set(plan.col.one_per_square, false);
    set(job.keeps_band, false);
    set(job.band_shift, kTileShift);
  }
}

template <Use kUse>
bool is_use(Job job) {
  bool same = true;
  for_each_setting<kUse>(job, [&](auto field, auto value) { same &= field == value; });
  return same;
}

template <Use kUse>
GQ_DEVICE decltype(auto) with_constants(const Job& job) {
  if constexpr (kUse == Use::kAny) {
    return job;
  } else {
    Job copy = job;
    for_each_setting<kUse>(copy, [](auto& field, auto value) { field = value; });
    return copy;
  }
}

}  // namespace gatequant::cuda
