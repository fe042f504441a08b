// Dequantizes either side from any layout: runs of codes into a plane, and the plane to the matrix.
#pragma once

#include "cuda/groups.h"

namespace gatequant::cuda {

template <Dtype kDtype>
struct DequantizeShared {
  Plane<kDtype> plane;
  float scales[kTileThreads];  // of each column, or each row's four blocks
  float values[256];           // of each code
  GroupTable groups;
};

template <Dtype kDtype>
GQ_DEVICE constexpr uint32_t nan_bits() {
  return kDtype == Dtype::kFloat32 ? kNanBits : traits(kDtype).nan_code;
}

template <Dtype kDtype>
GQ_DEVICE void dequantize_tile(const DequantizePlan& plan, const GroupSpan& span, const Tile& tile,
                               DequantizeShared<kDtype>& shared) {
  constexpr int kRowScales = kTileCols / kBlock;
  const MxGeometry& g = plan.geometry;
  const bool by_row = plan.axis == Axes::kRow;
  const bool down = !by_row && g.layout == Layout::kGemm;
  const bool fp4 = values_per_byte(g.format) == 2;
  const auto is_inside = [&](const Run& run) { return run.row < tile.rows && run.col < tile.cols; };

  Wide codes[kRunsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const Run run = down ? run_down(i) : run_across(i);
    if (!is_inside(run)) continue;
    const CodePlace place = code_place(g, plan.axis, span, tile.row + run.row, tile.col + run.col);
    const uint8_t* line = plan.side.data.line(place.line);
    const int count = down ? kRun : tile.cols - run.col;
    codes[i] = fp4 ? slice<4>(load_bytes<2, uint8_t>(line + (place.index >> 1), count >> 1), 0)
                   : load_bytes<4, uint8_t>(line + place.index, count);
  }
  const int thread = thread_index();
  const Run block = by_row ? Run{thread / kRowScales, thread % kRowScales * kBlock} : Run{0, thread};
  if (is_inside(block)) {
    const int64_t at = scale_offset(g, plan.axis, span, tile.row + block.row, tile.col + block.col);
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
    if (by_row || down) {
      values = values * splat(shared.scales[down ? run.col : run.row * kRowScales + run.col / kBlock]);
    } else {
      values = values * load<Floats>(&shared.scales[run.col + first]);
    }
    Chunk<kDtype> chunk = to_chunk<kDtype>(values);
    mark_nans(chunk, values, nan_bits<kDtype>());
    if (down) {
      constexpr int kBits = 8 * byte_size(kDtype);
      uint8_t* top = shared.plane.at(run.row + first, run.col);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        store(top + shared.plane.offset(i),
              static_cast<Element<kDtype>>(chunk.word[i * kBits / 32] >> i * kBits % 32));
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
  const MxGeometry& g = plan.geometry;
  const FormatTraits format = traits(g.format);
  for (int code = thread_index(); code < 1 << format.bits; code += kTileThreads) {
    shared.values[code] = decode(format, code);
  }
  const bool valid = shared.groups.build(g.groups);
  const Share share = filling_share();
  if (g.groups.ends != nullptr && share.index < share.count) {
    constexpr uint32_t kNans = nan_bits<kDtype>() * (kDtype == Dtype::kFloat32 ? 1 : 0x10001);
    const int64_t used_rows = valid ? shared.groups.last().end : 0;
    fill(gap_in(plan.out, used_rows, g.rows, 0, g.cols * byte_size(kDtype)), valid ? 0 : kNans, share);
  }
  if (!valid) return;
  for (int64_t y = blockIdx.y; y < shared.groups.bands(); y += gridDim.y) {
    const Tile band = shared.groups.enter_band(g.groups, y);
    for (int64_t index = blockIdx.x; index * kTileCols < g.cols; index += gridDim.x) {
      dequantize_tile(plan, shared.groups.current(), tile_in(band, index, g.cols), shared);
    }
  }
}

}  // namespace gatequant::cuda
