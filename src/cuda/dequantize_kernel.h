// Dequantizes either side from any layout: runs of codes into a plane, and the plane to the matrix.
#pragma once

#include "cuda/groups.h"

namespace gatequant::cuda {

template <Dtype kDtype>
struct DequantizeShared {
  Plane<kDtype> plane;
  float scales[kTileThreads];  // of each column, or each row's four blocks
  float values[256];           // of each code
  GroupFinder groups;
};

template <Dtype kDtype>
GQ_DEVICE void dequantize_tile(const DequantizePlan& plan, const GroupSpan& span, const Tile& tile,
                               DequantizeShared<kDtype>& shared) {
  constexpr int kRowScales = kTileCols / kMxBlock;
  const bool by_row = plan.side.axis == Axis::kRow;
  const bool down = plan.side.column_major;
  const bool fp4 = values_per_byte(plan.scheme.element) == 2;
  const auto is_inside = [&](const Run& run) { return run.row < tile.rows && run.col < tile.cols; };

  Wide codes[kRunsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run = down ? run_down(i) : run_across(i);
    if (!is_inside(run)) continue;
    const CodePlace place = code_place(plan.side, span, tile.row + run.row, tile.col + run.col);
    const uint8_t* line = plan.side.data.line(place.line);
    const int count = down ? kRun : tile.cols - run.col;
    codes[i] = fp4 ? slice<4>(load_bytes<2, uint8_t>(line + (place.index >> 1), count >> 1), 0)
                   : load_bytes<4, uint8_t>(line + place.index, count);
  }
  const int thread = thread_index();
  const Run block = by_row ? Run{thread / kRowScales, thread % kRowScales * kMxBlock} : Run{0, thread};
  if (is_inside(block)) {
    const int64_t at = scale_offset(plan, plan.side, span, tile.row + block.row, tile.col + block.col);
    shared.scales[thread] = bit_cast<float>(scale_bits(plan.side.scales[at]));
  }
  __syncthreads();

#pragma unroll
  for (int part = 0; part < 2 * kRunsPerThread; ++part) {
    const Run run = down ? run_down(part / 2) : run_across(part / 2);
    if (!is_inside(run)) continue;
    const int first = part % 2 * kLanes;
    const uint32_t* word = codes[part / 2].word;
    Floats values;
    if (fp4) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) values.lane[i] = shared.values[word[part % 2] >> 4 * i & 0xF];
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        values.lane[i] = shared.values[word[(first + i) / 4] >> i % 4 * 8 & 0xFF];
    }
    const Floats scales =
        by_row || down ? splat(shared.scales[down ? run.col : run.row * kRowScales + run.col / kMxBlock])
                       : load<Floats>(&shared.scales[run.col + first]);
    values =
        each([](float element, float scale) { return dequantized(element, scale, kDtype); }, values, scales);
    Chunk<kDtype> chunk = to_chunk<kDtype>(values);
    mark_nans(chunk, values, traits(kDtype).nan_code);
    if (down) {
      constexpr int kBits = 8 * byte_size(kDtype);
      uint8_t* top = shared.plane.at(run.row + first, run.col);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        store(top + shared.plane.offset(i),
              static_cast<Bits<kDtype>>(chunk.word[i * kBits / 32] >> i * kBits % 32));
      }
    } else {
      store(shared.plane.at(run.row, run.col + first), chunk);
    }
  }
  __syncthreads();
  write_tile(plan.out, tile, shared.plane);
}

template <Dtype kDtype>
GQ_KERNEL(kTileThreads, kResidentTiles)
void dequantize_kernel(const __grid_constant__ DequantizePlan plan) {
  auto& shared = shared_memory<DequantizeShared<kDtype>>();
  const FormatTraits format = traits(plan.scheme.element);
  for (int code = thread_index(); code < 1 << format.bits; code += kTileThreads) {
    shared.values[code] = decode(format, code);
  }
  const bool valid = shared.groups.start(plan.groups);
  if (const Share share = filling_share(); plan.groups.ends != nullptr && share.index < share.count) {
    constexpr uint32_t kNans = traits(kDtype).nan_code * (kDtype == Dtype::kFloat32 ? 1 : 0x10001);
    const int64_t used_rows = valid ? plan.groups.end(plan.groups.count - 1) : 0;
    fill(gap_in(plan.out, used_rows, plan.rows, 0, plan.cols * byte_size(kDtype)), valid ? 0 : kNans, share);
  }
  for (int64_t y = blockIdx.y; valid && y < band_count(plan.groups); y += gridDim.y) {
    const Tile band = shared.groups.enter(plan.groups, y);
    for (int64_t index = blockIdx.x; band.rows > 0 && index * kTileCols < plan.cols; index += gridDim.x) {
      dequantize_tile(plan, shared.groups.span(), tile_in(band, index, plan.cols), shared);
    }
  }
}

}  // namespace gatequant::cuda
