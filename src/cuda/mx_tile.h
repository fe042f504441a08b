// Quantizes a plane along either axis or both: amax, scale, encode, store.
#pragma once

#include "cuda/job.h"
#include "cuda/tile.h"

namespace gatequant::cuda {

inline constexpr int kTileBlocks = kTileCols / kMxBlock;
static_assert(kTileRows == kMxBlock && kTileThreads == kTileCols && kTileThreads == kTileRows * kTileBlocks,
              "each thread makes one row scale and one column scale");

// What each block's values are multiplied by: NaN where the scale is.
struct alignas(kWideBytes) Factors {
  float col[kTileCols];
  float row[kTileRows][kTileBlocks];
};

// ---- Scales ----

template <Dtype kDtype>
GQ_DEVICE uint32_t row_amax(Plane<kDtype>& plane, int row, int block) {
  const uint8_t* at = plane.at(row, block * kMxBlock);
  uint32_t amax = 0;
#pragma unroll
  for (int byte = 0; byte < kMxBlock * byte_size(kDtype); byte += kWideBytes) {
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
  constexpr int kRows = kTileRows / kPerWord;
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

// The number of a tile's first row block, and of its column block in its group.
GQ_DEVICE int64_t first_block(const Tile& tile) { return static_cast<uint64_t>(tile.col) / kMxBlock; }
GQ_DEVICE int64_t band_in(const GroupSpan& span, const Tile& tile) {
  return static_cast<uint64_t>(tile.row - span.start) / kMxBlock;
}

// Writes the tile's scales and factors. Returns whether this thread met a NaN scale.
template <Dtype kDtype>
GQ_DEVICE bool make_scales(const Job& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           Factors& factors) {
  const Plan& plan = job.plan;
  const int thread = thread_index();
  bool any_nan = false;
  if (plan.row.wanted) {
    const int row = thread / kWarp * kRowsAtOnce + thread % kRowsAtOnce;
    const int block = thread % kWarp / kRowsAtOnce;
    const uint32_t scale = scale_byte(row_amax(plane, row, block), job.scale_carry, job.emax);
    factors.row[row][block] = factor_for(scale);
    any_nan |= scale == kNanScale;
    if (row < tile.rows && block * kMxBlock < tile.cols) {
      plan.row.scales[row_scale_offset(plan.row, span, tile.row + row, first_block(tile) + block)] = scale;
    }
  }
  if (plan.col.wanted) {
    const uint32_t scale = scale_byte(col_amax(plane), job.scale_carry, job.emax);
    factors.col[thread] = factor_for(scale);
    any_nan |= scale == kNanScale;
    if (thread < tile.cols) {
      plan.col.scales[col_scale_offset(plan, plan.col, span, band_in(span, tile), tile.col + thread)] = scale;
    }
  }
  return any_nan;
}

// The tiles on a group's right and bottom edges zero the scales that pad it.
GQ_COLD void pad_scales(const Plan& plan, const GroupSpan& span, Tile tile) {
  const bool right = tile.col + tile.cols == plan.cols;
  const bool bottom = tile.row + tile.rows == span.end;
  const bool swizzled = plan.row.scale_order == ScaleOrder::kSwizzled;
  const int thread = thread_index();
  static_assert(kTileThreads >= kSwizzleLines, "a thread for each row of padding");

  const int64_t row = tile.row + thread;
  const int64_t padded_end = span.start + span.after.row_scales - span.before.row_scales;
  if (plan.row.wanted && (bottom && swizzled ? row < padded_end : thread < tile.rows)) {
    const int64_t end_of_tile = first_block(tile) + ceil_div(tile.cols, kMxBlock);
    const int64_t end = right ? plan.row.scales_per_row : end_of_tile;
#pragma unroll 1
    for (int64_t block = thread < tile.rows ? end_of_tile : first_block(tile); block < end; ++block) {
      plan.row.scales[row_scale_offset(plan.row, span, row, block)] = 0;
    }
  }
  if (!plan.col.wanted) return;
  const int64_t band = band_in(span, tile);
  const int64_t end_band = bottom ? col_scale_count(plan, plan.col, span) : band + 1;
  const int64_t end_col = right && swizzled ? pad_to(plan.cols, kSwizzleLines) : tile.col + tile.cols;
#pragma unroll 1
  for (int64_t col = tile.col + thread; col < end_col; col += kTileThreads) {
#pragma unroll 1
    for (int64_t padding = col < plan.cols ? band + 1 : band; padding < end_band; ++padding) {
      plan.col.scales[col_scale_offset(plan, plan.col, span, padding, col)] = 0;
    }
  }
}

// ---- Codes ----

// Why a tile's codes may need more than a plain wide store.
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

template <Element kElement>
GQ_DEVICE uint8_t* code_address(OutLines data, CodePlace place) {
  return data.line(place.line) + (place.index >> (values_per_byte(kElement) - 1));
}

// Encodes and stores a run. Of the `count` values there are to store, those past `inside` are padding.
// kE2M1 stands for both FP4 formats.
template <Dtype kDtype, Element kElement>
GQ_DEVICE void store_run(const Job& job, RunValues run, Hazards hazards, uint8_t* to, int count,
                         int inside = kRun) {
  if constexpr (kElement != Element::kE2M1) {
    Wide codes = join(encode_fp8<kElement>(run.low), encode_fp8<kElement>(run.high));
    if (!hazards.any) return store(to, codes);
    if (hazards.any_nan) {
      Words<2> low = slice<2>(codes, 0);
      Words<2> high = slice<2>(codes, 2);
      mark_nans(low, run.low, traits(kElement).nan_code);
      mark_nans(high, run.high, traits(kElement).nan_code);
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
template <Element kElement, Dtype kDtype>
GQ_DEVICE void encode_across(const Job& job, const Tile& tile, Plane<kDtype>& plane, const Factors& factors,
                             bool with_col, Hazards hazards) {
  constexpr int kRowsApart = kTileRows / kRunsPerThread;
  const Plan& plan = job.plan;
  const Run first = run_across(0);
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
    RunValues values{widen<kDtype>(load<Chunk<kDtype>>(at)),
                     widen<kDtype>(load<Chunk<kDtype>>(at + sizeof(Chunk<kDtype>)))};
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      keep_in_register(values.low.lane[lane]);
      keep_in_register(values.high.lane[lane]);
    }
    if (plan.row.wanted)
      store_run<kDtype, kElement>(job, scaled(values, *row_factor), hazards, row_codes, count);
    if (with_col) {
      store_run<kDtype, kElement>(job, scaled(values, load<RunValues>(&factors.col[first.col])), hazards,
                                  col_codes, count);
    }
    at += plane.offset(kRowsApart);
    row_factor += kRowsApart * kTileBlocks;
    row_codes += kRowsApart * plan.row.data.pitch;
    col_codes += kRowsApart * plan.col.data.pitch;
  }
}

// The column side of the gemm layout, with the rows that pad a group's last band.
template <Element kElement, Dtype kDtype>
GQ_DEVICE void encode_down(const Job& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           const Factors& factors, Hazards hazards) {
#pragma unroll 1
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run = run_down(i);
    if (run.col >= tile.cols) return;
    const uint8_t* top = plane.at(run.row, run.col);
    RunValues values;
#pragma unroll
    for (int row = 0; row < kLanes; ++row) {
      values.low.lane[row] = value_of<kDtype>(load<Bits<kDtype>>(top + plane.offset(row)), 0);
      values.high.lane[row] = value_of<kDtype>(load<Bits<kDtype>>(top + plane.offset(kLanes + row)), 0);
    }
    const CodePlace place = code_place(job.plan.col, span, tile.row + run.row, tile.col + run.col);
    store_run<kDtype, kElement>(job, scaled(values, factors.col[run.col]), hazards,
                                code_address<kElement>(job.plan.col.data, place), kRun, tile.rows - run.row);
  }
}

template <Element kElement, Dtype kDtype>
GQ_DEVICE void encode_tile(const Job& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                           const Factors& factors, Hazards hazards) {
  const Plan& plan = job.plan;
  const bool column_major = plan.col.wanted && plan.col.column_major;
  if (plan.row.wanted || !column_major) {
    encode_across<kElement>(job, tile, plane, factors, plan.col.wanted && !column_major, hazards);
  }
  if (column_major) encode_down<kElement>(job, span, tile, plane, factors, hazards);
}

// Each thread must have finished its own chunks of the plane. The block reads the plane and the factors
// until the barrier that follows.
template <Dtype kDtype>
GQ_DEVICE void quantize_tile(const Job& job, const GroupSpan& span, const Tile& tile, Plane<kDtype>& plane,
                             Factors& factors) {
  if (tile.on_edge) {
    clear_outside(plane, tile);
    if (job.plan.row.block_multiple > 1) pad_scales(job.plan, span, tile);
  }
  __syncthreads();
  const bool any_nan = __syncthreads_or(make_scales(job, span, tile, plane, factors)) != 0;
  const Hazards hazards{any_nan, any_nan || tile.cols < kTileCols || !job.aligned_codes};
  switch (job.plan.scheme.element) {
    case Element::kE4M3: return encode_tile<Element::kE4M3>(job, span, tile, plane, factors, hazards);
    case Element::kE5M2: return encode_tile<Element::kE5M2>(job, span, tile, plane, factors, hazards);
    case Element::kE2M1:
    case Element::kE1M2: return encode_tile<Element::kE2M1>(job, span, tile, plane, factors, hazards);
    case Element::kInt8: __builtin_unreachable();  // it has no power-of-two scales
  }
}

}  // namespace gatequant::cuda
