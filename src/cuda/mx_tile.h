// Quantizes a plane along either axis or both: amax, scale, encode, store.
#pragma once

#include "cuda/codes.h"
#include "cuda/tile.h"

namespace gatequant::cuda {

// An MxPlan, with what the host can work out once for all threads.
struct MxJob {
  MxPlan plan;
  uint32_t scale_carry;
  int emax;
  Fp4Encoding fp4;
  int64_t tiles;       // across a band
  int sum_tasks;       // for a band's row_weight_grad
  bool split_halves;   // see the backward run_tile()
  bool aligned_codes;  // whether every line of codes starts on a wide boundary
  bool plain_swiglu;   // unmodified, and not interleaved
};

inline constexpr int kTileBlocks = kTileCols / kBlock;
static_assert(kTileThreads == kTileCols && kTileThreads == kBlock * kTileBlocks,
              "each thread makes one row scale and one column scale");

// What each block's values are multiplied by: NaN where the scale is.
struct alignas(kWideBytes) Factors {
  float col[kTileCols];
  float row[kBlock][kTileBlocks];
};

// ---- Scales ----

template <Dtype kDtype>
GQ_DEVICE uint32_t row_amax(Plane<kDtype>& plane, int row, int block) {
  const uint8_t* at = plane.at(row, block * kBlock);
  uint32_t amax = 0;
#pragma unroll
  for (int byte = 0; byte < kBlock * byte_size(kDtype); byte += kWideBytes) {
    const auto wide = load<Wide>(at + byte);
#pragma unroll
    for (const uint32_t word : wide.word) amax = larger_magnitudes<kDtype>(amax, word);
  }
  if constexpr (kDtype != Dtype::kFloat32) amax = larger_magnitudes<kDtype>(amax, amax >> 16);
  return magnitude_bits(value_of<kDtype>(amax, 0));
}

// Of the column with this thread's number. Where a word has two columns, two threads take half its rows each.
template <Dtype kDtype>
GQ_DEVICE uint32_t col_amax(Plane<kDtype>& plane) {
  constexpr int kPerWord = 4 / byte_size(kDtype);
  constexpr int kRows = kBlock / kPerWord;
  const int place = thread_index() % kPerWord;
  const uint8_t* top = plane.at(place * kRows, thread_index() - place);
  uint32_t amax = 0;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    amax = larger_magnitudes<kDtype>(amax, load<uint32_t>(top + plane.offset(row)));
  }
  if constexpr (kPerWord == 2) amax = larger_magnitudes<kDtype>(amax, __shfl_xor_sync(kWholeWarp, amax, 1));
  return magnitude_bits(value_of<kDtype>(amax >> 16 * place, 0));
}

GQ_DEVICE float factor_for(uint32_t scale) {
  return bit_cast<float>(scale_bits((2 * kScaleBias - scale) & 0xFF));
}

// Writes the tile's scales and factors. Returns whether this thread met a NaN scale.
template <Dtype kDtype>
GQ_DEVICE bool make_scales(const MxJob& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           Factors& factors) {
  const MxPlan& plan = job.plan;
  const int thread = thread_index();
  bool any_nan = false;
  if (plan.row.wanted) {
    const int row = thread / kWarp * kSweepRows + thread % kSweepRows;
    const int block = thread % kWarp / kSweepRows;
    const uint32_t scale = scale_byte(row_amax(plane, row, block), job.scale_carry, job.emax);
    factors.row[row][block] = factor_for(scale);
    any_nan |= scale == kNanScale;
    if (row < tile.rows && block * kBlock < tile.cols) {
      plan.row.scales[row_scale_offset(plan.geometry, span, tile.row + row, first_block(tile) + block)] =
          scale;
    }
  }
  if (plan.col.wanted) {
    const uint32_t scale = scale_byte(col_amax(plane), job.scale_carry, job.emax);
    factors.col[thread] = factor_for(scale);
    any_nan |= scale == kNanScale;
    if (thread < tile.cols) {
      plan.col.scales[col_scale_offset(plan.geometry, span, band_in(span, tile), tile.col + thread)] = scale;
    }
  }
  return any_nan;
}

// The tiles on a group's right and bottom edges zero the scales that pad it to whole pairs or slabs.
GQ_COLD void pad_scales(const MxPlan& plan, const GroupSpan& span, Tile tile) {
  const MxGeometry& g = plan.geometry;
  const bool right = tile.col + tile.cols == g.cols;
  const bool bottom = tile.row + tile.rows == span.end;
  const bool gemm = g.layout == Layout::kGemm;
  const int thread = thread_index();
  static_assert(kTileThreads >= kSlab, "a thread for each row of a slab");

  const int64_t row = tile.row + thread;
  if (plan.row.wanted && (bottom && gemm ? row < span.start + span.slabs() * kSlab : thread < tile.rows)) {
    const int64_t end_of_tile = first_block(tile) + ceil_div(tile.cols, kBlock);
    const int64_t end = right ? row_scale_width(g) : end_of_tile;
#pragma unroll 1
    for (int64_t block = thread < tile.rows ? end_of_tile : first_block(tile); block < end; ++block) {
      plan.row.scales[row_scale_offset(g, span, row, block)] = 0;
    }
  }
  if (!plan.col.wanted) return;
  const int64_t band = band_in(span, tile);
  const int64_t end_band = !bottom ? band + 1 : gemm ? span.slabs() * kSlabBlocks : round_up(span.bands(), 2);
  const int64_t end_col = right && gemm ? round_up(g.cols, kSlab) : tile.col + tile.cols;
#pragma unroll 1
  for (int64_t col = tile.col + thread; col < end_col; col += kTileThreads) {
#pragma unroll 1
    for (int64_t padding = col < g.cols ? band + 1 : band; padding < end_band; ++padding) {
      plan.col.scales[col_scale_offset(g, span, padding, col)] = 0;
    }
  }
}

// ---- Codes ----

// What stands between a tile's codes and a plain store.
struct Hazards {
  bool any_nan;
  bool any;  // NaNs, a short line or a misaligned one
};

struct RunValues {
  Floats low;
  Floats high;
};

// Exact, unless it underflows; rounding down then keeps a negative value below zero for Rounding::kFloor.
GQ_DEVICE RunValues scaled(const RunValues& values, const RunValues& factors) {
  const auto times = [](float value, float factor) { return __fmul_rd(value, factor); };
  return {each(times, values.low, factors.low), each(times, values.high, factors.high)};
}

GQ_DEVICE RunValues scaled(const RunValues& values, float factor) {
  return scaled(values, {splat(factor), splat(factor)});
}

template <Format kFormat>
GQ_DEVICE uint8_t* code_address(OutLines data, CodePlace place) {
  return data.line(place.line) + (place.index >> (values_per_byte(kFormat) - 1));
}

// Encodes and stores a run. Of the `count` values there are to store, those past `inside` are padding.
// kE2M1 stands for both FP4 formats.
template <Dtype kDtype, Format kFormat>
GQ_DEVICE void store_run(const MxJob& job, RunValues run, Hazards hazards, uint8_t* to, int count,
                         int inside = kRun) {
  if constexpr (kFormat != Format::kE2M1) {
    Wide codes = join(encode_fp8<kFormat>(run.low), encode_fp8<kFormat>(run.high));
    if (!hazards.any) return store(to, codes);
    if (hazards.any_nan) {
      Words<2> low = slice<2>(codes, 0);
      Words<2> high = slice<2>(codes, 2);
      mark_nans(low, run.low, traits(kFormat).nan_code);
      mark_nans(high, run.high, traits(kFormat).nan_code);
      codes = join(low, high);
      keep_first_bits(codes, 8 * inside);
    }
    store_bytes(to, codes, count);
  } else {
    if (hazards.any_nan) {
      const auto zero_nan = [](float value) { return isnan(value) ? 0.0F : value; };
      run = {each(zero_nan, run.low), each(zero_nan, run.high)};
    }
    const Words<2> codes = join(encode_fp4<kDtype>(job.fp4, run.low), encode_fp4<kDtype>(job.fp4, run.high));
    if (!hazards.any) return store(to, codes);
    store_bytes(to, codes, count >> 1);
  }
}

// The row side, and the column side where its data is row-major too. They share the widened values.
template <Format kFormat, Dtype kDtype>
GQ_DEVICE void encode_across(const MxJob& job, const Tile& tile, Plane<kDtype>& plane, const Factors& factors,
                             bool with_col, Hazards hazards) {
  constexpr int kRowsApart = kBlock / kRunsPerThread;
  const MxPlan& plan = job.plan;
  const Run first = run_across(0);
  const int count = tile.cols - first.col;
  if (count <= 0) return;
  const CodePlace place{tile.row + first.row, tile.col + first.col};
  uint8_t* row_codes = code_address<kFormat>(plan.row.data, place);
  uint8_t* col_codes = code_address<kFormat>(plan.col.data, place);
  const uint8_t* at = plane.at(first.row, first.col);
  const float* row_factor = &factors.row[first.row][first.col / kBlock];
#pragma unroll
  for (int row = 0; row < kBlock; row += kRowsApart) {
    if (first.row + row >= tile.rows) return;
    RunValues values{widen<kDtype>(load<Chunk<kDtype>>(at)),
                     widen<kDtype>(load<Chunk<kDtype>>(at + sizeof(Chunk<kDtype>)))};
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      keep_in_register(values.low.lane[lane]);
      keep_in_register(values.high.lane[lane]);
    }
    if (plan.row.wanted)
      store_run<kDtype, kFormat>(job, scaled(values, *row_factor), hazards, row_codes, count);
    if (with_col) {
      store_run<kDtype, kFormat>(job, scaled(values, load<RunValues>(&factors.col[first.col])), hazards,
                                 col_codes, count);
    }
    at += plane.offset(kRowsApart);
    row_factor += kRowsApart * kTileBlocks;
    row_codes += kRowsApart * plan.row.data.pitch;
    col_codes += kRowsApart * plan.col.data.pitch;
  }
}

// The column side of the gemm layout, with the rows that pad a group's last band.
template <Format kFormat, Dtype kDtype>
GQ_DEVICE void encode_down(const MxJob& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           const Factors& factors, Hazards hazards) {
#pragma unroll 1
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run = run_down(i);
    if (run.col >= tile.cols) return;
    const uint8_t* top = plane.at(run.row, run.col);
    RunValues values;
#pragma unroll
    for (int row = 0; row < kLanes; ++row) {
      values.low.lane[row] = value_of<kDtype>(load<Element<kDtype>>(top + plane.offset(row)), 0);
      values.high.lane[row] = value_of<kDtype>(load<Element<kDtype>>(top + plane.offset(kLanes + row)), 0);
    }
    const CodePlace place =
        code_place(job.plan.geometry, Axes::kCol, span, tile.row + run.row, tile.col + run.col);
    store_run<kDtype, kFormat>(job, scaled(values, factors.col[run.col]), hazards,
                               code_address<kFormat>(job.plan.col.data, place), kRun, tile.rows - run.row);
  }
}

template <Format kFormat, Dtype kDtype>
GQ_DEVICE void encode_tile(const MxJob& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           const Factors& factors, Hazards hazards) {
  const MxPlan& plan = job.plan;
  const bool column_major = plan.col.wanted && plan.geometry.layout == Layout::kGemm;
  if (plan.row.wanted || !column_major) {
    encode_across<kFormat>(job, tile, plane, factors, plan.col.wanted && !column_major, hazards);
  }
  if (column_major) encode_down<kFormat>(job, span, tile, plane, factors, hazards);
}

// Each thread must have finished its own chunks of the plane. The block reads the plane and the factors
// until the barrier that follows.
template <Dtype kDtype>
GQ_DEVICE void quantize_tile(const MxJob& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                             Factors& factors) {
  const MxGeometry& g = job.plan.geometry;
  if (tile.on_edge) {
    clear_outside(plane, tile);
    if (g.layout != Layout::kPlain) pad_scales(job.plan, span, tile);
  }
  __syncthreads();
  const bool any_nan = __syncthreads_or(make_scales(job, span, tile, plane, factors)) != 0;
  const Hazards hazards{any_nan, any_nan || tile.cols < kTileCols || !job.aligned_codes};
  if (g.format == Format::kE4M3) {
    encode_tile<Format::kE4M3>(job, span, tile, plane, factors, hazards);
  } else if (g.format == Format::kE5M2) {
    encode_tile<Format::kE5M2>(job, span, tile, plane, factors, hazards);
  } else {
    encode_tile<Format::kE2M1>(job, span, tile, plane, factors, hazards);
  }
}

}  // namespace gatequant::cuda
