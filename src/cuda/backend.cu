// Picks each plan's kernel and grid.
#include "cuda/backend.h"

#include <algorithm>
#include <bit>

#include "cuda/dequantize_kernel.h"
#include "cuda/general_kernel.h"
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
dim3 launch_grid(int64_t tiles, int64_t bands, const Execution& execution) {
  tiles = greater<int64_t>(tiles, 1);
  const int64_t per_block = std::clamp<int64_t>(tiles * bands / kPlentyOfBlocks, 1, kMostTilesPerBlock);
  const int64_t across = std::min({ceil_div(tiles, per_block), kMostBlocksX, most_blocks(execution)});
  const int64_t bands_per_block = greater<int64_t>(per_block / tiles, 1);
  const int64_t down =
      std::min({ceil_div(bands, bands_per_block), kMostBlocksY, most_blocks(execution) / across});
  return {static_cast<uint32_t>(across), static_cast<uint32_t>(down)};
}

// Bands with no rows are little work, so they get no thread blocks of their own beyond those that fill gaps.
dim3 launch_grid(int64_t tiles, int64_t bands, const Groups& groups, const Execution& execution) {
  const int64_t filling = ceil_div<int64_t>(kFillingBlocks, greater<int64_t>(tiles, 1));
  return launch_grid(tiles, std::clamp<int64_t>(bands, 1, greater(groups.rows, filling)), execution);
}

Job job_for(const Plan& plan) {
  const Source& source = plan.source;
  const Scheme& scheme = plan.scheme;
  const bool split_halves =
      source.kind == SourceKind::kGluBackward && !source.interleaved() && source.pairs % scheme.block != 0;
  const int64_t tiled_cols = split_halves ? plan.cols : source.pairs;
  const uint32_t input_bits =
      low_bits(source.gate) | low_bits(source.grad) | (source.interleaved() ? 0 : low_bits(source.up));
  const int band_rows = plan.col.wanted || scheme.square ? greater(scheme.block, kTileRows) : kTileRows;
  const int band_shift = std::countr_zero(static_cast<unsigned>(band_rows));
  return {
      .plan = plan,
      .scale_carry = scale_carry(scheme.element, scheme.rule),
      .emax = traits(scheme.element).emax(),
      .grid = grid_for(scheme.element),
      .fp4 = traits(scheme.element).bits == 4 ? fp4_encoding(scheme.element, scheme.rounding) : Fp4Encoding{},
      .encoder = encoder_for(scheme.element),
      .band_shift = band_shift,
      .bands = band_count(plan.groups, band_shift),
      .tiles = ceil_div(tiled_cols, kTileCols),
      .tiled_cols = tiled_cols,
      .kept_cols = 0,
      .sum_tasks = plan.row_weight_grad != nullptr ? band_rows / kTileWarps : 0,
      .split_halves = split_halves,
      .aligned_inputs = input_bits % kWideBytes == 0,
      .aligned_codes = (low_bits(plan.row.data) | low_bits(plan.col.data)) % kWideBytes == 0,
      .plain_swiglu =
          source.glu.activation == Activation::kSilu && !source.glu.modified && !source.interleaved(),
      .has_gaps = plan.groups.ends != nullptr || plan.row.one_per_square,
      .keeps_band =
          band_rows > kTileRows && source.dtype != Dtype::kFloat32 && source.kind != SourceKind::kGluBackward,
      .searches = scheme.rule == ScaleRule::kSearch,
      .measures = false};
}

Failure launch_tiles(void (*kernel)(Job), const Job& job, size_t shared_bytes, const Execution& execution) {
  const dim3 grid = launch_grid(job.sum_tasks + job.tiles, job.bands, job.plan.groups, execution);
  return launch(kernel, job, grid, kTileThreads, static_cast<int>(shared_bytes), execution);
}

// Each instance takes seconds to compile for each architecture, so only the commonest dtype has its own.
template <Dtype kDtype>
auto general_kernel_for(const Job& job) {
  if constexpr (kDtype == Dtype::kBfloat16) {
    if (is_use<Use::kNvfp4>(job)) return general_kernel<kDtype, Use::kNvfp4>;
    if (is_use<Use::kFp8Block>(job)) return general_kernel<kDtype, Use::kFp8Block>;
    if (is_use<Use::kFakeQuant>(job)) return general_kernel<kDtype, Use::kFakeQuant>;
  }
  return general_kernel<kDtype, Use::kAny>;
}

template <Dtype kDtype>
Failure launch_general(const Job& job, const Execution& execution) {
  const auto kernel = general_kernel_for<kDtype>(job);
  const Plan& plan = job.plan;
  const int planes = input_planes(plan.source.kind) + (job.keeps_band ? kFloatBlock / kTileRows - 1 : 0);
  const size_t shared_bytes = sizeof(GeneralShared) + planes * sizeof(Plane<kDtype>);
  if (plan.scheme.scale == ScaleKind::kTwoLevel && plan.given_amax == nullptr) {
    const dim3 grid = launch_grid(ceil_div(plan.amax_count, kTileThreads), 1, execution);
    if (const Failure failure = launch(clear_amaxes_kernel, plan, grid, kTileThreads, 0, execution))
      return failure;
    Job measuring = job;
    measuring.measures = true;
    measuring.has_gaps = false;
    measuring.sum_tasks = 0;
    if (const Failure failure = launch_tiles(kernel, measuring, shared_bytes, execution)) return failure;
  }
  return launch_tiles(kernel, job, shared_bytes, execution);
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
  const Plan& plan = job.plan;
  constexpr size_t kTwoPlanes = 2 * sizeof(Plane<kDtype>);
  switch (plan.scheme.scale) {
    case ScaleKind::kPowerOfTwo:
      if (!fits_mx_kernel(plan)) break;
      return with(plan.source.kind, [&](auto kind) {
        return launch_tiles(mx_kernel<kDtype, kind()>, job, sizeof(MxShared<kDtype, kind()>), execution);
      });
    case ScaleKind::kFloat:
      if (plan.scheme.block == kWholeRow) return launch_rows<kDtype>(job, execution);
      if (!fits_row_tile_kernel(plan)) break;
      return launch_tiles(row_tile_kernel<kDtype, ScaleKind::kFloat>, job, kTwoPlanes, execution);
    case ScaleKind::kGiven:
      return launch_tiles(row_tile_kernel<kDtype, ScaleKind::kGiven>, job, kTwoPlanes, execution);
    case ScaleKind::kTwoLevel: break;
  }
  return launch_general<kDtype>(job, execution);
}

class Cuda final : public Backend {
 public:
  Failure run(const Plan& plan, const Execution& execution) const override {
    if (plan.rows == 0 && plan.groups.ends == nullptr && plan.scheme.scale != ScaleKind::kTwoLevel)
      return nullptr;
    return with(plan.source.dtype, [&](auto dtype) { return launch_job<dtype()>(job_for(plan), execution); });
  }

  Failure run(const DequantizePlan& plan, const Execution& execution) const override {
    if (plan.rows == 0 || plan.cols == 0) return nullptr;
    const dim3 grid = launch_grid(ceil_div(plan.cols, kTileCols), band_count(plan.groups, kTileShift),
                                  plan.groups, execution);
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
