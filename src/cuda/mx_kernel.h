// The kernel behind every MX call. Its stage fills a plane, and quantize_tile() does the rest.
#pragma once

#include "cuda/gated_tile.h"
#include "cuda/groups.h"
#include "cuda/mx_tile.h"
#include "cuda/row_sum.h"

namespace gatequant::cuda {

template <Dtype kDtype, Stage kStage>
struct MxShared {
  // x in one plane or two, then grad.
  Plane<kDtype> planes[kStage == Stage::kIdentity ? 1 : kStage == Stage::kGlu ? 2 : 3];
  Factors factors;
  GroupTable groups;
};

// As many as leave each thread the registers that it needs. The wider a tile's input, the fewer it takes
// to keep memory busy.
GQ_HD constexpr int resident_tiles(Dtype dtype, Stage stage) {
  if (stage == Stage::kGluBackward) return dtype == Dtype::kFloat32 ? 3 : 4;
  if (dtype == Dtype::kFloat32) return 4;
  return stage == Stage::kGlu ? 5 : kResidentTiles;
}

// ---- Stages ----

template <Dtype kDtype>
GQ_DEVICE void run_tile(const MxJob& job, const GroupSpan& span, const Tile& band, int64_t index,
                        MxShared<kDtype, Stage::kIdentity>& shared) {
  const Tile tile = tile_in(band, index, job.plan.source.cols);
  start_tile_copy(shared.planes[0], job.plan.source.x, tile);
  finish_tile_copies();
  quantize_tile(job, span, tile, shared.planes[0], shared.factors);
}

// The commonest activation, with no choice left in its loop. The result replaces plane 0.
template <Dtype kDtype>
GQ_DEVICE void activate_plain_swiglu(Plane<kDtype>* planes, const Source& source, const Tile& tile) {
  if (own_col() >= tile.cols) return;
  uint8_t* at = planes[0].at(0, own_row(), own_col());
  const int gate_plane = source.gate == GateSide::kRight ? 1 : 0;
  const uint8_t* gates = at + gate_plane * sizeof *planes;
  const uint8_t* ups = at + (1 - gate_plane) * sizeof *planes;
  const int rows = tile.rows - own_row();
#pragma unroll
  for (int row = 0; row < kBlock; row += kSweepRows) {
    if (row >= rows) return;
    const int offset = planes->offset(row);
    const Floats gate = widen<kDtype>(load<Chunk<kDtype>>(gates + offset));
    const Floats up = widen<kDtype>(load<Chunk<kDtype>>(ups + offset));
    store(at + offset,
          to_chunk<kDtype>(glu_forward<Activation::kSilu, false>(source.glu, gate, up, splat(1))));
  }
}

template <Dtype kDtype>
GQ_DEVICE void run_tile(const MxJob& job, const GroupSpan& span, const Tile& band, int64_t index,
                        MxShared<kDtype, Stage::kGlu>& shared) {
  const Source& source = job.plan.source;
  const Tile tile = tile_in(band, index, source.cols);
  start_pair_copies(shared.planes, source, tile);
  finish_tile_copies();
  if (job.plain_swiglu) {
    activate_plain_swiglu(shared.planes, source, tile);
  } else {
    for_each_slot(shared.planes, source, tile, [&](const PairSlot<kDtype>& slot) {
      const Pairs<kDtype> pairs = slot.read();
      __syncwarp();  // where x is interleaved, the result replaces another thread's pairs
      if (!slot.inside) return;
      store(shared.planes[0].at(slot.sweep, own_row(), own_col()), forward(source, slot.row, pairs));
    });
  }
  quantize_tile(job, span, tile, shared.planes[0], shared.factors);
}

// The gradients replace x in its two planes, so a tile of pairs gives two tiles of output. That fails
// where the right half of x starts inside a row block. With such `split_halves`, a tile is one of output:
// it computes both gradients and keeps one, and the tile that has both halves takes the row's first pairs
// after its last.
template <Dtype kDtype>
GQ_DEVICE void run_tile(const MxJob& job, const GroupSpan& span, const Tile& band, int64_t index,
                        MxShared<kDtype, Stage::kGluBackward>& shared) {
  const Source& source = job.plan.source;
  Plane<kDtype>* planes = shared.planes;
  const Tile tile = tile_in(band, index, job.split_halves ? source.cols : source.pairs());
  const int half = tile.col < source.pairs() ? 0 : 1;
  const int64_t first_pair = tile.col - half * source.pairs();
  const int seam = up_to(tile.cols, source.pairs() - first_pair);
#pragma unroll 1
  for (int done = 0; done < tile.cols; done = done == 0 ? seam : tile.cols) {
    const Tile pairs{tile.row, done == 0 ? first_pair : 0, tile.rows, done == 0 ? seam : tile.cols - seam};
    start_pair_copies(planes, source, pairs, done);
    start_tile_copy(planes[2], source.grad, pairs, done);
  }
  finish_tile_copies();

  for_each_slot(planes, source, tile, [&](const PairSlot<kDtype>& slot) {
    if (!slot.inside) return;
    const auto grad = load<Chunk<kDtype>>(planes[2].at(slot.sweep, own_row(), own_col()));
    slot.write(backward(source, slot.row, grad, slot.read()));
  });
  __syncwarp();
#pragma unroll 1
  for (int col = greater(own_col(), seam); col < lesser(own_col() + kLanes, tile.cols); ++col) {
#pragma unroll 1
    for (int row = own_row(); row < tile.rows; row += kSweepRows) {
      store(planes[0].at(row, col), load<Element<kDtype>>(planes[1].at(row, col)));
    }
  }

#pragma unroll 1
  for (int plane = half; plane <= (job.split_halves ? half : 1); ++plane) {
    const Tile output = job.split_halves ? tile : columns_of_x(source, tile, plane);
    if (output.cols > 0) quantize_tile(job, span, output, planes[plane], shared.factors);
  }
}

// ---- What belongs to no tile ----

GQ_COLD void finish_groups(const MxPlan& plan, const GroupTable& table, Share share) {
  const Groups& groups = plan.geometry.groups;
  if (plan.padded_ends != nullptr && share.index < kTileWarps) {
    table.for_each_in_segment(groups, thread_index(), [&](const GroupSpan& span) {
      plan.padded_ends[span.index] = static_cast<int32_t>(span.padded_end());
    });
  }
  // Each segment's gaps go to a team of warps. The last group's gap can be as large as the matrix.
  const int teams = lesser(share.count, kTileThreads);
  const int team = share.index % teams;
  const Share in_team{share.index / teams, (share.count - team + teams - 1) / teams};
  for (int segment = team; segment < kTileThreads; segment += teams) {
    table.for_each_in_segment(groups, segment, [&](const GroupSpan& span) {
      if (span.index < groups.count - 1) fill(gap_after_group(plan, span), 0, in_team);
    });
  }
  fill(gap_after_group(plan, table.last()), 0, share);
  for_each_final_gap(plan, table.last(), [&](const Gap& gap) { fill(gap, 0, share); });
}

// For broken group ends: NaN scales and weight gradients, and zeros for the rest.
GQ_COLD void refuse_groups(const MxPlan& plan, Share share) {
  const MxGeometry& g = plan.geometry;
  const auto fill_dense = [&](void* data, int64_t bytes, uint32_t pattern) {
    if (data != nullptr) fill({{static_cast<uint8_t*>(data), 0}, 1, bytes}, pattern, share);
  };
  fill_dense(plan.row.scales, plan.row.scale_bytes, kNanScale * 0x01010101U);
  fill_dense(plan.col.scales, plan.col.scale_bytes, kNanScale * 0x01010101U);
  fill_dense(plan.row_weight_grad, g.rows * int64_t{sizeof(float)}, kNanBits);
  fill_dense(plan.padded_ends, g.groups.count * int64_t{sizeof(int32_t)}, 0);
  const int packed = values_per_byte(g.format);
  if (plan.row.wanted) fill({plan.row.data, g.rows, g.cols / packed}, 0, share);
  if (!plan.col.wanted) return;
  fill(g.layout == Layout::kGemm ? Gap{plan.col.data, g.cols, g.padded_rows / packed}
                                 : Gap{plan.col.data, g.rows, g.cols / packed},
       0, share);
}

template <Dtype kDtype, Stage kStage>
GQ_KERNEL(kTileThreads, resident_tiles(kDtype, kStage))
void mx_kernel(const __grid_constant__ MxJob job) {
  auto& shared = shared_memory<MxShared<kDtype, kStage>>();
  const Groups& groups = job.plan.geometry.groups;
  const bool valid = shared.groups.build(groups);
  if (groups.ends != nullptr) {
    const Share share = filling_share();
    if (share.index < share.count) {
      if (valid) {
        finish_groups(job.plan, shared.groups, share);
      } else {
        refuse_groups(job.plan, share);
      }
    }
    if (!valid) return;
  }
  const int sum_tasks = kStage == Stage::kGluBackward ? job.sum_tasks : 0;
  for (int64_t y = blockIdx.y; y < shared.groups.bands(); y += gridDim.y) {
    const Tile band = shared.groups.enter_band(groups, y);
    for (int64_t task = blockIdx.x; task < sum_tasks + job.tiles; task += gridDim.x) {
      if constexpr (kStage == Stage::kGluBackward) {
        if (task < sum_tasks) {
          sum_row_weight_grads<kDtype>(job.plan, band, static_cast<int>(task));
          continue;
        }
      }
      run_tile(job, shared.groups.current(), band, task - sum_tasks, shared);
      __syncthreads();
    }
  }
}

}  // namespace gatequant::cuda
