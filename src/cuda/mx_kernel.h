// The kernel for the commonest schemes: MXFP8 and MXFP4 with none of the training options. It has an instance
// for each kind of source, and encodes both sides from one reading of the plane.
#pragma once

#include "cuda/bands.h"
#include "cuda/runs.h"
#include "cuda/source_tile.h"

namespace gatequant::cuda {

inline constexpr int kTileBlocks = kTileCols / kMxBlock;
static_assert(kMxBlock == kRunsPerThread * kRun, "each thread makes one row scale and one column scale");

GQ_HD constexpr bool mx_kernel_encodes(Element element) { return 8 % traits(element).bits == 0; }

inline bool fits_mx_kernel(const Plan& plan) {
  const Scheme& scheme = plan.scheme;
  return mx_kernel_encodes(scheme.element) && scheme.rule != ScaleRule::kSearch &&
         scheme.rounding != Rounding::kStochastic && !scheme.square && !plan.col.hadamard &&
         !plan.row.as_values;
}

// What each block's values are multiplied by: NaN where the scale is.
struct alignas(kWideBytes) Factors {
  float col[kTileCols];
  float row[kTileRows][kTileBlocks];
  Vote nan;
};

template <Dtype kDtype, SourceKind kKind>
struct MxShared {
  Plane<kDtype> planes[input_planes(kKind)];
  Factors factors;
  GroupFinder groups;
};

// Writes the tile's scales and factors. Returns whether this thread met a NaN scale.
template <Dtype kDtype>
GQ_DEVICE bool make_scales(const Job& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           Factors& factors) {
  const Plan& plan = job.plan;
  const auto block_at = [](uint64_t place) { return static_cast<int64_t>(place / kMxBlock); };
  uint32_t largest = 0;
  const auto scale_for = [&](uint32_t amax, float& factor) {
    const uint32_t scale = scale_byte(amax, job.scale_carry, job.emax);
    factor = bit_cast<float>(amax >= kInfinityBits ? kNanBits
                                                   : greater((2 * kScaleBias - scale) << 23, scale_bits(0)));
    largest = greater(largest, amax);
    return static_cast<uint8_t>(scale);
  };
  if (plan.row.wanted) {
    const Run run = run_to_measure(false, 0);
    const int block = run.col / kMxBlock;
    const uint8_t scale = scale_for(amaxes_across<true>(plane).first, factors.row[run.row][block]);
    if (run.is_in(tile))
      plan.row.scales[row_scale_offset(plan.row, span, tile.row + run.row, block_at(tile.col) + block)] =
          scale;
  }
  if (plan.col.wanted) {
    const int col = thread_index();
    const uint8_t scale = scale_for(amaxes_down<true>(plane).first, factors.col[col]);
    if (col < tile.cols)
      plan.col
          .scales[col_scale_offset(plan, plan.col, span, block_at(tile.row - span.start), tile.col + col)] =
          scale;
  }
  return largest >= kInfinityBits;
}

// Exact, unless it underflows; rounding down then keeps a negative value below zero for Rounding::kFloor.
GQ_DEVICE RunValues times_powers_of_two(const RunValues& values, const RunValues& factors) {
  return each_of_run([](float value, float factor) { return __fmul_rd(value, factor); }, values, factors);
}

// The row side, and the column side where its data is row-major too. They share the widened values.
template <Element kElement, Dtype kDtype>
GQ_DEVICE void encode_across(const Job& job, const Tile& tile, Plane<kDtype>& plane, const Factors& factors,
                             bool with_col, Hazards hazards) {
  constexpr int kRowsApart = kTileRows / kRunsPerThread;
  const Plan& plan = job.plan;
  const Run first = run_to_code(false, 0);
  const int count = tile.cols - first.col;
  if (count <= 0) return;
  const CodePlace place{tile.row + first.row, tile.col + first.col};
  uint8_t* row_codes = code_address<kElement>(plan.row.data, place);
  uint8_t* col_codes = code_address<kElement>(plan.col.data, place);
  const uint8_t* at = plane.at(first.row, first.col);
  const float* row_factor = &factors.row[first.row][first.col / kMxBlock];
#pragma unroll
  for (int row = 0; row < kTileRows; row += kRowsApart) {
    if (first.row + row >= tile.rows) return;
    RunValues values = load_across<kDtype>(at + plane.offset(row));
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      keep_in_register(values.low.lane[lane]);
      keep_in_register(values.high.lane[lane]);
    }
    if (plan.row.wanted) {
      const RunValues scaled = times_powers_of_two(values, splat_run(row_factor[row * kTileBlocks]));
      store_run<kElement, kDtype>(job, scaled, hazards, row_codes, count);
    }
    if (with_col) {
      const RunValues scaled = times_powers_of_two(values, load<RunValues>(&factors.col[first.col]));
      store_run<kElement, kDtype>(job, scaled, hazards, col_codes, count);
    }
    row_codes += kRowsApart * plan.row.data.pitch;
    col_codes += kRowsApart * plan.col.data.pitch;
  }
}

// A column-major side, with the rows that pad a group's last band.
template <Element kElement, Dtype kDtype>
GQ_DEVICE void encode_down(const Job& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           const Factors& factors, Hazards hazards) {
  const Side& side = job.plan.col;
#pragma unroll 1
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run = run_to_code(true, i);
    if (run.col >= tile.cols) return;
    const RunValues scaled = times_powers_of_two(load_run(plane, run, true), splat_run(factors.col[run.col]));
    const CodePlace place = code_place(side, span, tile.row + run.row, tile.col + run.col);
    store_run<kElement, kDtype>(job, scaled, hazards, code_address<kElement>(side.data, place), kRun,
                                tile.rows - run.row);
  }
}

template <Dtype kDtype>
GQ_DEVICE void quantize_mx_tile(const Job& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                                Factors& factors) {
  const Plan& plan = job.plan;
  finish_plane(plan, span, tile, plane);
  const bool any_nan = factors.nan.any(make_scales(job, span, tile, plane, factors));
  const Hazards hazards{any_nan, any_nan || tile.cols < kTileCols || !job.aligned_codes};
  const bool down = plan.col.wanted && plan.col.column_major;
  with_encoder(job.encoder, [&](auto element) GQ_INLINED {
    if constexpr (mx_kernel_encodes(element.value)) {
      if (plan.row.wanted || !down)
        encode_across<element.value>(job, tile, plane, factors, plan.col.wanted && !down, hazards);
      if (down) encode_down<element.value>(job, span, tile, plane, factors, hazards);
    }
  });
}

// How many thread blocks share a multiprocessor. More inputs take more registers, so fewer fit; but each then
// has more bytes in flight, so memory stays as busy.
GQ_HD constexpr int resident_tiles(Dtype dtype, SourceKind kind) {
  return lesser(kResidentTiles + 1 - input_planes(kind), dtype != Dtype::kFloat32 ? kResidentTiles
                                                         : input_planes(kind) > 2 ? 3
                                                                                  : 4);
}

template <Dtype kDtype, SourceKind kKind>
GQ_KERNEL(kTileThreads, resident_tiles(kDtype, kKind))
void mx_kernel(const __grid_constant__ Job job) {
  auto& shared = shared_memory<MxShared<kDtype, kKind>>();
  if (!start_bands(job, shared.groups)) return;
  for_each_tile<kDtype>(job, kKind, kTileShift, shared.groups, [&](const Tile& tile) GQ_INLINED {
    make_tile(job, kKind, tile, shared.planes);
    for_each_output(job, kKind, tile, [&](int plane, const Tile& output) GQ_INLINED {
      quantize_mx_tile(job, shared.groups.span(), output, shared.planes[plane], shared.factors);
    });
    __syncthreads();
  });
}

}  // namespace gatequant::cuda
