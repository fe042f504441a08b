// Picks each plan's kernel and grid.
#include "cuda/backend.h"

#include <algorithm>

#include "cuda/dequantize_kernel.h"
#include "cuda/mx_kernel.h"
#include "cuda/row_kernels.h"

namespace gatequant::cuda {
namespace {

// A few waves of a large GPU. Smaller calls give each block one tile; larger ones share its start-up
// among a few.
constexpr int64_t kPlentyOfBlocks = 4096;
constexpr int64_t kMostTilesPerBlock = 4;

int64_t most_blocks(const Execution& execution) {
  return execution.context.max_workers > 0 ? execution.context.max_workers : INT64_MAX;
}

// x runs along a band and y down the bands. Kernels stride over whatever the grid does not cover, so
// the blocks that run together read neighbouring memory.
dim3 grid_for(int64_t tiles, int64_t bands, const Execution& execution) {
  tiles = greater<int64_t>(tiles, 1);
  const int64_t per_block = std::clamp<int64_t>(tiles * bands / kPlentyOfBlocks, 1, kMostTilesPerBlock);
  const int64_t across = std::min({ceil_div(tiles, per_block), kMostBlocksX, most_blocks(execution)});
  const int64_t bands_per_block = greater<int64_t>(per_block / tiles, 1);
  const int64_t down =
      std::min({ceil_div(bands, bands_per_block), kMostBlocksY, most_blocks(execution) / across});
  return {static_cast<uint32_t>(across), static_cast<uint32_t>(down)};
}

// Each group has padding to write, even with no rows.
dim3 grid_for(int64_t tiles, const Groups& groups, const Execution& execution) {
  const int64_t filling = lesser(groups.count, ceil_div<int64_t>(kFillingBlocks, greater<int64_t>(tiles, 1)));
  return grid_for(tiles, greater(most_bands(groups), filling), execution);
}

bool is_aligned(OutLines lines) {
  return (reinterpret_cast<uintptr_t>(lines.data) | static_cast<uint64_t>(lines.pitch)) % kWideBytes == 0;
}

MxJob job_for(const MxPlan& plan) {
  const Source& source = plan.source;
  const Format format = plan.geometry.format;
  const bool split_halves = source.stage == Stage::kGluBackward && source.gate != GateSide::kInterleaved &&
                            source.pairs() % kBlock != 0;
  return {.plan = plan,
          .scale_carry = scale_carry(format, plan.rule),
          .emax = traits(format).emax(),
          .fp4 = values_per_byte(format) == 2 ? fp4_encoding(format, plan.rounding) : Fp4Encoding{},
          .tiles = ceil_div(split_halves ? source.cols : source.pairs(), kTileCols),
          .sum_tasks = plan.row_weight_grad != nullptr ? kSumTasks : 0,
          .split_halves = split_halves,
          .aligned_codes = is_aligned(plan.row.data) && is_aligned(plan.col.data),
          .plain_swiglu = source.glu.activation == Activation::kSilu && !source.glu.modified &&
                          source.gate != GateSide::kInterleaved};
}

template <Dtype kDtype, Stage kStage>
Failure launch_mx(const MxJob& job, const Execution& execution) {
  static_assert(sizeof(MxShared<kDtype, kStage>) <= kMostSharedBytes);
  const dim3 grid = grid_for(job.sum_tasks + job.tiles, job.plan.geometry.groups, execution);
  return launch(mx_kernel<kDtype, kStage>, job, grid, kTileThreads, sizeof(MxShared<kDtype, kStage>),
                execution);
}

template <Dtype kDtype, class Plan>
Failure launch_gated(void (*kernel)(Plan), const Plan& plan, const Execution& execution) {
  const Source& source = plan.source;
  if (source.rows == 0 || source.cols == 0) return nullptr;
  const dim3 grid = grid_for(ceil_div(source.cols, kTileCols), ceil_div(source.rows, kBlock), execution);
  return launch(kernel, plan, grid, kTileThreads, sizeof(GatedShared<kDtype>), execution);
}

template <Dtype kDtype>
Failure launch_rows(const GluQuantPlan& plan, const Execution& execution) {
  const Source& source = plan.source;
  if (source.rows == 0) return nullptr;
  constexpr int64_t kChunkBytes = sizeof(Chunk<kDtype>);
  const int64_t chunks = ceil_div(source.cols, kLanes);
  const int64_t kept = lesser(chunks, (kMostSharedBytes - int64_t{sizeof(RowShared)}) / kChunkBytes);
  // Few rows leave the GPU idle, and finish soonest when spread over the most threads.
  const int64_t per_thread = source.rows < kPlentyOfBlocks / 8 ? 1 : kMostTilesPerBlock;
  const int64_t threads =
      std::clamp<int64_t>(round_up(ceil_div(chunks, per_thread), kWarp), kWarp, kMostRowThreads);
  const dim3 grid(static_cast<uint32_t>(std::min({source.rows, kMostBlocksX, most_blocks(execution)})));
  return launch(glu_quant_rows_kernel<kDtype>, RowJob{plan, kept * kLanes}, grid, static_cast<int>(threads),
                static_cast<int>(sizeof(RowShared) + kept * kChunkBytes), execution);
}

class Cuda final : public Backend {
 public:
  Failure run(const MxPlan& plan, const Execution& execution) const override {
    if (plan.source.rows == 0 && plan.geometry.groups.ends == nullptr) return nullptr;
    const MxJob job = job_for(plan);
    return with_dtype(plan.source.dtype, [&](auto dtype) {
      if (plan.source.stage == Stage::kIdentity) return launch_mx<dtype(), Stage::kIdentity>(job, execution);
      if (plan.source.stage == Stage::kGlu) return launch_mx<dtype(), Stage::kGlu>(job, execution);
      return launch_mx<dtype(), Stage::kGluBackward>(job, execution);
    });
  }

  Failure run(const GateGeluPlan& plan, const Execution& execution) const override {
    return with_dtype(plan.source.dtype, [&](auto dtype) {
      return launch_gated<dtype()>(gate_gelu_kernel<dtype()>, plan, execution);
    });
  }

  Failure run(const GluQuantPlan& plan, const Execution& execution) const override {
    return with_dtype(plan.source.dtype, [&](auto dtype) {
      return plan.blocked ? launch_gated<dtype()>(glu_quant_blocks_kernel<dtype()>, plan, execution)
                          : launch_rows<dtype()>(plan, execution);
    });
  }

  Failure run(const DequantizePlan& plan, const Execution& execution) const override {
    const MxGeometry& g = plan.geometry;
    if (g.rows == 0 || g.cols == 0) return nullptr;
    const dim3 grid = grid_for(ceil_div(g.cols, kTileCols), most_bands(g.groups), execution);
    return with_dtype(plan.dtype, [&](auto dtype) {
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
