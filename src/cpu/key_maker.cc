#include "cpu/key_maker.h"

#include <algorithm>

#include "numerics/row_sum.h"

namespace gatequant::cpu {
namespace {

KeyRow gradient_row(KeyScratch& scratch, int side) {
  return {scratch.gradients[side][0], scratch.gradients[side][1]};
}

}  // namespace

KeyMaker::KeyMaker(const Kernels& kernels, const Source& source)
    : kernels_(kernels), source_(source), loop_(kernels.keys_loop(source)), lead_cols_(source.cols) {
  if (source.stage == Stage::kGluBackward && source.gate != GateSide::kInterleaved) {
    // Twins too must start where a tile can.
    lead_cols_ = std::min(round_up(source.pairs(), kSlab), source.cols);
  }
}

void KeyMaker::make(KeyScratch& scratch, const KeyRun& run) const {
  if (source_.stage != Stage::kGluBackward) {
    loop_(source_.glu, scratch.reader.read(kernels_, source_, run.first, run.count, run.later),
          std::max(run.count, kMinRun), {run.keys, {}, nullptr});
  } else if (source_.gate == GateSide::kInterleaved) {
    make_interleaved_gradients(scratch, run);
  } else {
    make_halved_gradients(scratch, run);
  }
}

Prefetch KeyMaker::deferred(Position later, int64_t count) const {
  if (source_.stage != Stage::kGluBackward || source_.gate != GateSide::kInterleaved) {
    return deferred_input(source_, later, count);
  }
  Prefetch half = deferred_input(source_, {later.row, later.col / 2}, count / 2);
  half.bytes /= 2;
  return half;
}

void KeyMaker::make_interleaved_gradients(KeyScratch& scratch, const KeyRun& run) const {
  const Position first{run.first.row, run.first.col / 2};
  const int64_t pairs = run.count / 2;
  const KeyRow gate = gradient_row(scratch, 0);
  const KeyRow up = gradient_row(scratch, 1);
  make_gradients(scratch, first, pairs, {run.later.row, run.later.col / 2}, gate, up);
  kernels_.zip_keys(gate.keys, up.keys, pairs, run.keys.keys);
  if (source_.dtype == Dtype::kFloat32) kernels_.zip_keys(gate.lifted, up.lifted, pairs, run.keys.lifted);
  add_weight_terms(scratch.weight_terms, first.col, pairs, run.weight_sums);
}

void KeyMaker::make_halved_gradients(KeyScratch& scratch, const KeyRun& run) const {
  // The right half's first columns, which the last run has in place of a twin.
  const int64_t shift = lead_cols_ - source_.pairs();
  const int64_t in_left_half = std::min(run.count, source_.pairs() - run.first.col);
  const KeyRow left = gradient_row(scratch, 0);
  const KeyRow right = gradient_row(scratch, 1);
  if (shift == 0) {
    make_gradients(scratch, run.first, run.count, run.later, run.keys, run.twin_keys);
  } else {
    make_gradients(scratch, run.first, run.twin_count > 0 ? shift + run.twin_count : in_left_half, run.later,
                   left, right);
    copy(left, 0, in_left_half, run.keys, 0);
    copy(right, shift, run.twin_count, run.twin_keys, 0);
  }
  add_weight_terms(scratch.weight_terms, run.first.col, in_left_half, run.weight_sums);
  if (in_left_half == run.count) return;
  if (run.first.col > 0) make_gradients(scratch, {run.first.row, 0}, shift, {run.later.row, 0}, left, right);
  copy(right, 0, shift, run.keys, in_left_half);
}

void KeyMaker::make_gradients(KeyScratch& scratch, Position first, int64_t pairs, Position later, KeyRow left,
                              KeyRow right) const {
  if (source_.gate == GateSide::kRight) std::swap(left, right);
  loop_(source_.glu, scratch.reader.read(kernels_, source_, first, pairs, later), std::max(pairs, kMinRun),
        {left, right, source_.row_weight != nullptr ? scratch.weight_terms : nullptr});
}

void KeyMaker::copy(KeyRow from, int64_t first, int64_t count, KeyRow to, int64_t at) const {
  if (count == 0) return;
  std::copy_n(from.keys + first, count, to.keys + at);
  if (source_.dtype == Dtype::kFloat32) std::copy_n(from.lifted + first, count, to.lifted + at);
}

void KeyMaker::add_weight_terms(const float* terms, int64_t first_pair, int64_t count, float* sums) const {
  for (int64_t done = 0; sums != nullptr && done < count;) {
    const int64_t lane = (first_pair + done) % kSumLanes;
    const int64_t run = std::min(count - done, kSumLanes - lane);
    kernels_.add(terms + done, run, sums + lane);
    done += run;
  }
}

}  // namespace gatequant::cpu
