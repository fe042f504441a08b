// The kernels whose scales are float32: gate_gelu_quant and glu_quant.
#pragma once

#include "cuda/codes.h"
#include "cuda/gated_tile.h"

namespace gatequant::cuda {

template <Dtype kDtype>
struct GatedShared {
  Plane<kDtype> planes[2];
};

// Calls visit(tile, slot, factors) for each of this thread's slots, with its columns' `col_factors` or ones.
template <Dtype kDtype, class Visit>
GQ_DEVICE void for_each_gated_slot(const Source& source, const float* col_factors, Visit visit) {
  Plane<kDtype>* planes = shared_memory<GatedShared<kDtype>>().planes;
  for (int64_t row = int64_t{blockIdx.y} * kBlock; row < source.rows; row += int64_t{gridDim.y} * kBlock) {
    const Tile band{row, 0, up_to(kBlock, source.rows - row), 0};
    for (int64_t index = blockIdx.x; index * kTileCols < source.cols; index += gridDim.x) {
      const Tile tile = tile_in(band, index, source.cols);
      start_pair_copies(planes, source, tile);
      const Floats factors =
          col_factors != nullptr ? load_factors(col_factors, tile.col + own_col(), source.cols) : splat(1);
      finish_tile_copies();
      for_each_slot(planes, source, tile, [&](const PairSlot<kDtype>& slot) { visit(tile, slot, factors); });
      __syncwarp();
    }
  }
}

template <Dtype kDtype>
GQ_KERNEL(kTileThreads, kResidentTiles)
void gate_gelu_kernel(const __grid_constant__ GateGeluPlan plan) {
  const Glu& glu = plan.source.glu;
  for_each_gated_slot<kDtype>(
      plan.source, plan.scale, [&](const Tile& tile, const PairSlot<kDtype>& slot, const Floats& scale) {
        if (!slot.inside) return;
        const Pairs<kDtype> pairs = slot.read();
        const Floats gate = widen<kDtype>(pairs.first);
        const Chunk<kDtype> gelu = glu.activation == Activation::kGeluTanh
                                       ? to_chunk<kDtype>(activate<Activation::kGeluTanh>(glu, gate))
                                       : to_chunk<kDtype>(activate<Activation::kGelu>(glu, gate));
        Floats values = widen<kDtype>(multiply<kDtype>(gelu, pairs.second));
        if (plan.clamp != INFINITY) values = clamp(values, plan.clamp);
        store_bytes(plan.out.line(slot.row) + tile.col + own_col(), encode_int8(values * scale),
                    tile.cols - own_col());
      });
}

// encode_scaled() for chunks that share a scale.
class ScaledEncoder {
 public:
  GQ_DEVICE ScaledEncoder(RowFormat format, float scale)
      : format_(format), divisor_(divisor(scale)), inverse_(reciprocal(divisor_)) {}

  GQ_DEVICE Words<2> operator()(const Floats& values) const {
    const bool ordinary = has_safe_reciprocal(divisor_);
    const Floats quotients =
        ordinary
            ? each([this](float value) { return divide_by_reciprocal(value, divisor_, inverse_); }, values)
            : each([this](float value) { return value / divisor_; }, values);
    if (format_ == RowFormat::kInt8) return encode_int8(quotients);
    Words<2> codes = encode_fp8<Format::kE4M3>(quotients);
    if (!ordinary) mark_nans(codes, quotients, traits(Format::kE4M3).nan_code);
    return codes;
  }

 private:
  RowFormat format_;
  float divisor_;
  float inverse_;
};

static_assert(kWideBlock == kTileCols, "a tile's row has one scale");

template <Dtype kDtype>
GQ_KERNEL(kTileThreads, kResidentTiles)
void glu_quant_blocks_kernel(const __grid_constant__ GluQuantPlan plan) {
  for_each_gated_slot<kDtype>(
      plan.source, plan.smooth, [&](const Tile& tile, const PairSlot<kDtype>& slot, const Floats& smooth) {
        const int left = tile.cols - own_col();
        Floats values = splat(0);
        if (slot.inside) {
          Chunk<kDtype> chunk = forward(plan.source, slot.row, slot.read());
          if (left < kLanes) keep_first_bits(chunk, left * byte_size(kDtype) * 8);
          values = widen<kDtype>(chunk) * smooth;
        }
        const uint32_t amax = largest_among<kRowThreads>(largest_magnitude(0, values));
        if (!slot.inside) return;
        const float scale = float_scale(plan.format, amax);
        if (own_col() == 0) plan.scales[slot.row * plan.scales_per_row() + tile.col / kWideBlock] = scale;
        store_bytes(plan.data.line(slot.row) + tile.col + own_col(),
                    ScaledEncoder(plan.format, scale)(values), left);
      });
}

// ---- One scale a row: a block takes a whole row, and keeps its activations until the scale is known ----

inline constexpr int kMostRowThreads = 512;

struct alignas(kWideBytes) RowShared {
  uint32_t warp_amax[kMostRowThreads / kWarp];
  // The kept chunks follow.
};

struct RowJob {
  GluQuantPlan plan;
  int64_t kept_cols;  // a multiple of kLanes; the columns past it are computed twice
};

GQ_DEVICE uint32_t largest_in_block(uint32_t amax, RowShared& shared) {
  constexpr int kMostWarps = kMostRowThreads / kWarp;
  amax = largest_among<kWarp>(amax);
  if (thread_index() % kWarp == 0) shared.warp_amax[thread_index() / kWarp] = amax;
  __syncthreads();
  const uint32_t warp = threadIdx.x % kMostWarps;
  return largest_among<kMostWarps>(warp * kWarp < blockDim.x ? shared.warp_amax[warp] : 0);
}

template <Dtype kDtype>
GQ_KERNEL(kDtype == Dtype::kFloat32 ? kMostRowThreads : kResidentTiles * kTileThreads, 1)
void glu_quant_rows_kernel(const __grid_constant__ RowJob job) {
  const GluQuantPlan& plan = job.plan;
  const Source& source = plan.source;
  auto& shared = shared_memory<RowShared>();
  auto* kept = reinterpret_cast<Chunk<kDtype>*>(&shared + 1);
  const int step = static_cast<int>(blockDim.x) * kLanes;

  for (int64_t row = blockIdx.x; row < source.rows; row += gridDim.x) {
    uint32_t amax = 0;
    // Two passes, for amax and for the codes, in one loop: they share most of their code.
#pragma unroll 1
    for (bool encoding = false;; encoding = true) {
      const ScaledEncoder encoder(plan.format, float_scale(plan.format, amax));
      const int64_t first_computed = encoding ? job.kept_cols : 0;
      Pairs<kDtype> next{};
#pragma unroll 1
      for (int64_t col = thread_index() * kLanes - step; col < source.cols; col += step) {
        const Pairs<kDtype> pairs = next;
        if (col + step >= first_computed && col + step < source.cols) {
          next = load_pairs<kDtype>(source, row, col + step);
        }
        if (col < 0) continue;
        // Past the row's end the inputs are zeros. So are their values, unless none in the row is finite.
        const auto chunk = col < first_computed ? kept[col / kLanes] : forward(source, row, pairs);
        Floats values = widen<kDtype>(chunk);
        if (plan.smooth != nullptr) values = values * load_factors(plan.smooth, col, source.cols);
        if (encoding) {
          store_bytes(plan.data.line(row) + col, encoder(values), up_to(kLanes, source.cols - col));
        } else {
          if (col < job.kept_cols) kept[col / kLanes] = chunk;
          amax = largest_magnitude(amax, values);
        }
      }
      if (encoding) break;
      amax = largest_in_block(amax, shared);
    }
    if (thread_index() == 0) plan.scales[row] = float_scale(plan.format, amax);
    __syncthreads();
  }
}

}  // namespace gatequant::cuda
