// Picks each plan's kernel and grid.
#include "cuda/backend.h"

#include <algorithm>

#include "cuda/dequantize_kernel.h"
#include "cuda/mx_kernel.h"
#include "cuda/row_kernels.h"

namespace gatequant::cuda {
namespace {

// A few waves of a large GPU. Smaller calls give each thread block one tile; larger ones share its start-up
// among a few.
constexpr int64_t kPlentyOfBlocks = 4096;
constexpr int64_t kMostTilesPerBlock = 4;

int64_t most_blocks(const Execution& execution) {
  return execution.context.max_workers > 0 ? execution.context.max_workers : INT64_MAX;
}

// x runs along a band and y down the bands. Kernels stride over whatever the grid does not cover, so
// the thread blocks that run together read neighbouring memory.
dim3 grid_for(int64_t tiles, int64_t bands, const Execution& execution) {
  tiles = greater<int64_t>(tiles, 1);
  const int64_t per_block = std::clamp<int64_t>(tiles * bands / kPlentyOfBlocks, 1, kMostTilesPerBlock);
  const int64_t across = std::min({ceil_div(tiles, per_block), kMostBlocksX, most_blocks(execution)});
  const int64_t bands_per_block = greater<int64_t>(per_block / tiles, 1);
  const int64_t down =
      std::min({ceil_div(bands, bands_per_block), kMostBlocksY, most_blocks(execution) / across});
  return {static_cast<uint32_t>(across), static_cast<uint32_t>(down)};
}

// Bands with no rows are little work, so they get no thread blocks of their own beyond those that fill gaps.
dim3 grid_for(int64_t tiles, const Groups& groups, const Execution& execution) {
  const int64_t filling = ceil_div<int64_t>(kFillingBlocks, greater<int64_t>(tiles, 1));
  return grid_for(tiles, lesser(band_count(groups), greater(groups.rows, filling)), execution);
}

Job job_for(const Plan& plan) {
  const Source& source = plan.source;
  const Scheme& scheme = plan.scheme;
  const bool split_halves =
      source.kind == SourceKind::kGluBackward && !source.interleaved() && source.pairs % scheme.block != 0;
  const int64_t tiled_cols = split_halves ? plan.cols : source.pairs;
  const uint32_t input_bits =
      low_bits(source.gate) | low_bits(source.grad) | (source.interleaved() ? 0 : low_bits(source.up));
  return {.plan = plan,
          .scale_carry = scale_carry(scheme.element, scheme.rule),
          .emax = traits(scheme.element).emax(),
          .fp4 = values_per_byte(scheme.element) == 2 ? fp4_encoding(scheme.element, scheme.rounding)
                                                      : Fp4Encoding{},
          .bands = band_count(plan.groups),
          .tiles = ceil_div(tiled_cols, kTileCols),
          .tiled_cols = tiled_cols,
          .kept_cols = 0,
          .sum_tasks = plan.row_weight_grad != nullptr ? kSumTasks : 0,
          .split_halves = split_halves,
          .aligned_inputs = input_bits % kWideBytes == 0,
          .aligned_codes = (low_bits(plan.row.data) | low_bits(plan.col.data)) % kWideBytes == 0,
          .plain_swiglu =
              source.glu.activation == Activation::kSilu && !source.glu.modified && !source.interleaved()};
}

template <class Shared>
Failure launch_tiles(void (*kernel)(Job), const Job& job, const Execution& execution) {
  static_assert(sizeof(Shared) <= kMostSharedBytes);
  const dim3 grid = grid_for(job.sum_tasks + job.tiles, job.plan.groups, execution);
  return launch(kernel, job, grid, kTileThreads, sizeof(Shared), execution);
}

template <Dtype kDtype>
Failure launch_rows(Job job, const Execution& execution) {
  const Plan& plan = job.plan;
  constexpr int64_t kChunkBytes = sizeof(Chunk<kDtype>);
  const int64_t chunks = ceil_div(plan.cols, kLanes);
  const int64_t kept = lesser(chunks, (kMostSharedBytes - int64_t{sizeof(RowShared)}) / kChunkBytes);
  job.kept_cols = kept * kLanes;
  // Few rows leave the GPU idle, and finish soonest when spread over the most threads.
  const int64_t per_thread = plan.rows < kPlentyOfBlocks / 8 ? 1 : kMostTilesPerBlock;
  const int64_t threads =
      std::clamp<int64_t>(round_up(ceil_div(chunks, per_thread), kWarp), kWarp, kMostRowThreads);
  const dim3 grid(static_cast<uint32_t>(std::min({plan.rows, kMostBlocksX, most_blocks(execution)})));
  return launch(whole_row_kernel<kDtype>, job, grid, static_cast<int>(threads),
                static_cast<int>(sizeof(RowShared) + kept * kChunkBytes), execution);
}

template <Dtype kDtype>
Failure launch_job(const Job& job, const Execution& execution) {
  switch (job.plan.scheme.scale) {
    case ScaleKind::kPowerOfTwo:
      return with(job.plan.source.kind, [&](auto kind) {
        return launch_tiles<MxShared<kDtype, kind()>>(mx_kernel<kDtype, kind()>, job, execution);
      });
    case ScaleKind::kFloat:
      if (job.plan.scheme.block == kWholeRow) return launch_rows<kDtype>(job, execution);
      return launch_tiles<Plane<kDtype>[2]>(row_tile_kernel<kDtype, ScaleKind::kFloat>, job, execution);
    case ScaleKind::kGiven:
      return launch_tiles<Plane<kDtype>[2]>(row_tile_kernel<kDtype, ScaleKind::kGiven>, job, execution);
  }
  __builtin_unreachable();
}

class Cuda final : public Backend {
 public:
  Failure run(const Plan& plan, const Execution& execution) const override {
    if (plan.rows == 0 && plan.groups.ends == nullptr) return nullptr;
    return with(plan.source.dtype, [&](auto dtype) { return launch_job<dtype()>(job_for(plan), execution); });
  }

  Failure run(const DequantizePlan& plan, const Execution& execution) const override {
    if (plan.rows == 0 || plan.cols == 0) return nullptr;
    const dim3 grid = grid_for(ceil_div(plan.cols, kTileCols), plan.groups, execution);
    return with(plan.dtype, [&](auto dtype) {
      return launch(dequantize_kernel<dtype()>, plan, grid, kTileThreads, sizeof(DequantizeShared<dtype()>),
                    execution);
    });
  }
};

}  // namespace

const Backend& backend() {
  static const Cuda cuda;
  return cuda;
}

}  // namespace gatequant::cuda
