#include "cpu/key_maker.h"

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

void KeyMaker::make(KeyScratch& scratch, int64_t row, int64_t col, int64_t count, KeyRow out,
                    float* weight_sums, Prefetcher& prefetcher) const {
  if (source_.stage == Stage::kGluBackward) {
    make_gradients(scratch, row, col, count, out, weight_sums, prefetcher);
  } else {
    loop_(source_.glu, scratch.reader.read(kernels_, source_, row, col, count), std::max(count, kMinRun), out,
          prefetcher);
  }
}

void KeyMaker::make_gradients(KeyScratch& scratch, int64_t row, int64_t col, int64_t count, KeyRow out,
                              float* weight_sums, Prefetcher& prefetcher) const {
  float* terms = weight_sums != nullptr ? scratch.weight_terms : nullptr;
  if (source_.gate == GateSide::kInterleaved) {
    const int64_t pairs = count / 2;
    const Operands operands = scratch.reader.read(kernels_, source_, row, col / 2, pairs);
    auto& [gate, up] = scratch.gradients;
    loop_(source_.glu, operands, std::max(pairs, kMinRun), {gate[0], gate[1], nullptr}, prefetcher);
    up_loop_(source_.glu, operands, std::max(pairs, kMinRun), {up[0], up[1], terms}, prefetcher);
    kernels_.zip_keys(gate[0], up[0], pairs, out.keys);
    if (source_.dtype == Dtype::kFloat32) kernels_.zip_keys(gate[1], up[1], pairs, out.lifted);
    add_weight_terms(terms, col / 2, pairs, weight_sums);
    return;
  }
  // The run may lie across the two halves.
  for (int64_t done = 0; done < count;) {
    const bool left = col + done < source_.pairs();
    const int64_t first = col + done - (left ? 0 : source_.pairs());
    const int64_t pairs = std::min(count - done, source_.pairs() - first);
    const bool is_gate = left == (source_.gate == GateSide::kLeft);
    (is_gate ? loop_ : up_loop_)(source_.glu, scratch.reader.read(kernels_, source_, row, first, pairs),
                                 std::max(pairs, kMinRun), {out.keys + done, out.lifted + done, terms},
                                 prefetcher);
    if (!is_gate) add_weight_terms(terms, first, pairs, weight_sums);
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
