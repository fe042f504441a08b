// The kernel behind every MX call. The source fills a plane, and quantize_tile() does the rest.
#pragma once

#include "cuda/gated_tile.h"
#include "cuda/groups.h"
#include "cuda/mx_tile.h"
#include "cuda/row_sum.h"

namespace gatequant::cuda {

template <Dtype kDtype, SourceKind kKind>
struct MxShared {
  Plane<kDtype> planes[input_planes(kKind)];
  Factors factors;
  GroupFinder groups;
};

// How many thread blocks share a multiprocessor. More inputs take more registers, so fewer fit; but each then
// has more bytes in flight, so memory stays as busy.
GQ_HD constexpr int resident_tiles(Dtype dtype, SourceKind kind) {
  return lesser(kResidentTiles + 1 - input_planes(kind), dtype != Dtype::kFloat32 ? kResidentTiles
                                                         : input_planes(kind) > 2 ? 3
                                                                                  : 4);
}

// The commonest activation, with no choice left in its loop. The result replaces the gates.
template <Dtype kDtype>
GQ_DEVICE void activate_plain_swiglu(Plane<kDtype>* planes, const Source& source, const Tile& tile) {
  if (own_col() >= tile.cols) return;
  uint8_t* gates = planes[0].at(own_row(), own_col());
  const int rows = tile.rows - own_row();
#pragma unroll
  for (int row = 0; row < kTileRows; row += kRowsAtOnce) {
    if (row >= rows) return;
    uint8_t* at = gates + planes->offset(row);
    const Floats gate = widen<kDtype>(load<Chunk<kDtype>>(at));
    const Floats up = widen<kDtype>(load<Chunk<kDtype>>(at + sizeof *planes));
    store(at, to_chunk<kDtype>(glu_forward<Activation::kSilu, false>(source.glu, gate, up, splat(1))));
  }
}

// Leaves a tile of the matrix, or of its activation, in plane 0.
template <SourceKind kKind, Dtype kDtype>
GQ_DEVICE void make_values(const Job& job, const Tile& tile, Plane<kDtype>* planes) {
  const Source& source = job.plan.source;
  start_copies(planes, source, kKind, tile, job.aligned_inputs);
  finish_tile_copies();
  if (kKind == SourceKind::kMatrix) return;
  if (job.plain_swiglu) return activate_plain_swiglu(planes, source, tile);
  for_each_slot(planes, source, tile, [&](const PairSlot<kDtype>& slot) {
    const Pairs<kDtype> pairs = slot.read();
    __syncwarp();  // where x is interleaved, the result replaces another thread's pairs
    if (slot.inside) store(planes->bytes + slot.offset, forward(source, slot.row, pairs));
  });
}

// Leaves the gradients in planes 0 and 1, in the order of their columns in x, so one tile of pairs gives two
// tiles of output. That needs the right half of x to start a new block.
//
// Otherwise job.split_halves is set, and `tile` is one of output: both gradients are computed, and the wanted
// ones go to plane 0. The tile with the middle of x in it takes a row's last pairs, and then its first.
template <Dtype kDtype>
GQ_DEVICE void make_gradients(const Job& job, const Tile& tile, Plane<kDtype>* planes) {
  const Source& source = job.plan.source;
  const bool in_right_half = tile.col >= source.pairs;
  const int64_t first_pair = tile.col - (in_right_half ? source.pairs : 0);
  const int middle = up_to(tile.cols, source.pairs - first_pair);
#pragma unroll 1
  for (int done = 0; done < tile.cols; done = done == 0 ? middle : tile.cols) {
    const Tile pairs{tile.row, done == 0 ? first_pair : 0, tile.rows,
                     done == 0 ? middle : tile.cols - middle};
    start_copies(planes, source, SourceKind::kGluBackward, pairs, job.aligned_inputs && !in_right_half, done);
  }
  finish_tile_copies();

  const bool ups_first = (source.gate_side == GateSide::kRight) != in_right_half;
  for_each_slot(planes, source, tile, [&](const PairSlot<kDtype>& slot) {
    if (!slot.inside) return;
    const auto grad = load<Chunk<kDtype>>(planes[2].bytes + slot.offset);
    const GluGradients g = gradients_of(source, slot.row, grad, slot.read());
    const Pairs<kDtype> pairs = as_stored<kDtype>(source, {to_chunk<kDtype>(g.gate), to_chunk<kDtype>(g.up)});
    store(ups_first ? slot.second : slot.first, pairs.first);
    store(ups_first ? slot.first : slot.second, pairs.second);
  });
  __syncwarp();
#pragma unroll 1
  for (int col = greater(own_col(), middle); col < lesser(own_col() + kLanes, tile.cols); ++col) {
#pragma unroll 1
    for (int row = own_row(); row < tile.rows; row += kRowsAtOnce) {
      store(planes[0].at(row, col), load<Bits<kDtype>>(planes[1].at(row, col)));
    }
  }
}

template <Dtype kDtype, SourceKind kKind>
GQ_DEVICE void run_tile(const Job& job, const Tile& tile, MxShared<kDtype, kKind>& shared) {
  const Source& source = job.plan.source;
  if constexpr (kKind != SourceKind::kGluBackward) {
    make_values<kKind>(job, tile, shared.planes);
    quantize_tile(job, shared.groups.span(), tile, shared.planes[0], shared.factors);
  } else {
    make_gradients(job, tile, shared.planes);
#pragma unroll 1
    for (int plane = 0; plane < (job.split_halves ? 1 : 2); ++plane) {
      Tile output = source.interleaved() ? interleaved_columns(tile, plane) : tile;
      if (!source.interleaved()) output.col += plane * source.pairs;
      if (output.cols > 0)
        quantize_tile(job, shared.groups.span(), output, shared.planes[plane], shared.factors);
    }
  }
}

template <Dtype kDtype, SourceKind kKind>
GQ_KERNEL(kTileThreads, resident_tiles(kDtype, kKind))
void mx_kernel(const __grid_constant__ Job job) {
  auto& shared = shared_memory<MxShared<kDtype, kKind>>();
  const Plan& plan = job.plan;
  const GroupSpan& span = shared.groups.span();
  const bool valid = shared.groups.start(plan.groups);
  if (plan.groups.ends != nullptr) {
    if (const Share share = filling_share(); share.index < share.count) {
      if (!valid) return refuse_groups(plan, share);
      shared.groups.enter_last(plan.groups);
      fill_past_groups(plan, span, share);
    }
    if (!valid) return;
  }
  const int sum_tasks = kKind == SourceKind::kGluBackward ? job.sum_tasks : 0;
  for (int64_t y = blockIdx.y; y < job.bands; y += gridDim.y) {
    const Tile band = shared.groups.enter(plan.groups, y);
    if (plan.groups.ends != nullptr && blockIdx.x == 0 && band.row == span.start) finish_group(plan, span);
    if (band.rows == 0) continue;
    for (int64_t task = blockIdx.x; task < sum_tasks + job.tiles; task += gridDim.x) {
      if (kKind == SourceKind::kGluBackward && task < sum_tasks) {
        sum_row_weight_grads<kDtype>(plan, band, static_cast<int>(task));
        continue;
      }
      run_tile(job, tile_in(band, task - sum_tasks, job.tiled_cols), shared);
      __syncthreads();
    }
  }
}

}  // namespace gatequant::cuda
