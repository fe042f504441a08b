#include "cpu/key_maker.h"

#include <algorithm>

#include "numerics/row_sum.h"

namespace gatequant::cpu {
namespace {

Result first_result(Stage stage) {
  if (stage == Stage::kIdentity) return Result::kInput;
  return stage == Stage::kGlu ? Result::kGlu : Result::kGateGradient;
}

}  // namespace

KeyMaker::KeyMaker(const Kernels& kernels, const Source& source)
    : kernels_(kernels),
      source_(source),
      loop_(kernels.keys_loop(source, first_result(source.stage))),
      up_loop_(kernels.keys_loop(source, Result::kUpGradient)) {}

void KeyMaker::make(KeyScratch& scratch, const KeyRun& run) const {
  if (source_.stage != Stage::kGluBackward) {
    loop_(source_.glu, scratch.reader.read(kernels_, source_, run.first, run.count, run.later),
          std::max(run.count, kMinRun), {run.keys, run.lifted, nullptr});
  } else if (source_.gate == GateSide::kInterleaved) {
    make_interleaved_gradients(scratch, run);
  } else {
    make_halved_gradients(scratch, run);
  }
}

Prefetch KeyMaker::deferred(Position later, int64_t count) const {
  if (source_.stage != Stage::kGluBackward) return deferred_input(source_, later, count);
  if (source_.gate != GateSide::kInterleaved)
    return deferred_input(source_, {later.row, later.col % source_.pairs()}, count);
  Prefetch half = deferred_input(source_, {later.row, later.col / 2}, count / 2);
  half.bytes /= 2;
  return half;
}

void KeyMaker::make_interleaved_gradients(KeyScratch& scratch, const KeyRun& run) const {
  const Position first{run.first.row, run.first.col / 2};
  const int64_t pairs = run.count / 2;
  const Operands operands =
      scratch.reader.read(kernels_, source_, first, pairs, {run.later.row, run.later.col / 2});
  float* terms = run.weight_sums != nullptr ? scratch.weight_terms : nullptr;
  auto& [gate, up] = scratch.gradients;
  loop_(source_.glu, operands, std::max(pairs, kMinRun), {gate[0], gate[1], nullptr});
  up_loop_(source_.glu, operands, std::max(pairs, kMinRun), {up[0], up[1], terms});
  kernels_.zip_keys(gate[0], up[0], pairs, run.keys);
  if (source_.dtype == Dtype::kFloat32) kernels_.zip_keys(gate[1], up[1], pairs, run.lifted);
  add_weight_terms(terms, first.col, pairs, run.weight_sums);
}

// The run may lie across the two halves.
void KeyMaker::make_halved_gradients(KeyScratch& scratch, const KeyRun& run) const {
  float* terms = run.weight_sums != nullptr ? scratch.weight_terms : nullptr;
  for (int64_t done = 0; done < run.count;) {
    const Position first{run.first.row, (run.first.col + done) % source_.pairs()};
    const Position later{run.later.row, (run.later.col + done) % source_.pairs()};
    const int64_t pairs = std::min(run.count - done, source_.pairs() - first.col);
    const bool is_gate = run.first.col + done == source_.gate_col(first.col);
    (is_gate ? loop_ : up_loop_)(source_.glu, scratch.reader.read(kernels_, source_, first, pairs, later),
                                 std::max(pairs, kMinRun), {run.keys + done, run.lifted + done, terms});
    if (!is_gate) add_weight_terms(terms, first.col, pairs, run.weight_sums);
    done += pairs;
  }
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
