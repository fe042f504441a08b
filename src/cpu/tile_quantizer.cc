#include "cpu/tile_quantizer.h"

#include <bit>

#include "cpu/tile_scales.h"

namespace gatequant::cpu {

TileQuantizer::TileQuantizer(const MxPipeline& pipeline, Scratch& scratch)
    : pipeline_(pipeline),
      kernels_(pipeline.kernels),
      plan_(pipeline.plan),
      scratch_(scratch),
      columns_(kernels_, plan_, pipeline.stream, scratch.columns) {}

void TileQuantizer::begin_tile(const GroupTile& tile) {
  tile_ = tile;
  width_ = round_up(tile.cols, is_gemm() ? kSlab : kStepValues);
}

int64_t TileQuantizer::strip_rows() const {
  return std::min<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(kStripValues / width_)), kBlock);
}

void TileQuantizer::open(Strip strip, const Prefetch& ahead) {
  if (plan_.col.wanted && strip.row % kBlock == 0) std::fill_n(scratch_.col_amax, width_, 0);
  ahead_ = ahead;
  if (waiting_.rows == 0) return;
  // The two sides each prefetch half of every row.
  ahead_.bytes /= 2;
  encode_waiting_rows((strip.row % kBlock + strip.rows) * width_ + kMinRun, ahead_);
  ahead_.rows.data += width_ / kStepValues * ahead_.bytes;
}

KeyRow TileQuantizer::keys(Strip strip, int64_t row) const {
  return {scratch_.keys + (row - strip.row) * width_, scratch_.lifted + row % kBlock * width_};
}

void TileQuantizer::close(Strip strip) {
  const int64_t count = strip.rows * width_;
  for (int64_t start = 0; tile_.cols < width_ && start < count; start += width_) {
    std::fill(scratch_.keys + start + tile_.cols, scratch_.keys + start + width_, 0);
  }
  std::fill(scratch_.keys + count, scratch_.keys + round_up(count, kStripMultiple), 0);
  kernels_.measure(scratch_.keys, count, width_, plan_.row.wanted ? scratch_.row_amax : nullptr,
                   plan_.col.wanted ? scratch_.col_amax : nullptr);
  const BlockScales scales{scratch_.row_scales + strip.row * row_blocks(), scratch_.row_floors};
  const EncodeLoop loop = plan_.row.wanted
                              ? pipeline_.encoders.rows[scale(scratch_.row_amax, count / kBlock, scales)]
                              : kernels_.split_keys;
  EncodeJob job = job_for(strip, scales, plan_.row.data);
  job.prefetch = ahead_;
  loop(job);

  const int64_t end = strip.row + strip.rows;
  const int64_t band = strip.row / kBlock * kBlock;
  if (plan_.col.wanted && (end == band + kBlock || end == tile_.rows)) end_band(band, end - band);
  if (end == tile_.rows) write_scales();
}

void TileQuantizer::finish() {
  encode_waiting_rows(INT64_MAX, {});
  columns_.flush();
}

void TileQuantizer::end_band(int64_t row, int64_t rows) {
  encode_waiting_rows(INT64_MAX, {});
  const BlockScales scales{scratch_.col_scales + row / kBlock * width_, scratch_.col_floors};
  waiting_loop_ = pipeline_.encoders.columns[scale(scratch_.col_amax, width_, scales)];
  waiting_ = job_for({row, rows}, scales, is_gemm() ? OutLines{} : plan_.col.data);
  values_freed_ = 0;
  if (is_gemm()) {
    waiting_.out = columns_.add_band(tile_, row, rows);
    waiting_.cols = round_up(tile_.cols, kStepValues);
    waiting_.pack = waiting_.stream = false;
  }
}

// Enough of them to free the band buffer's first `values`.
void TileQuantizer::encode_waiting_rows(int64_t values, const Prefetch& prefetch) {
  EncodeJob job = waiting_;
  job.prefetch = prefetch;
  for (job.rows = 0; job.rows < waiting_.rows && values_freed_ < values; ++job.rows)
    values_freed_ += job.width;
  if (job.rows == 0) return;
  waiting_loop_(job);
  waiting_.rows -= job.rows;
  if (waiting_.rows == 0) return;
  waiting_.fields += job.rows * job.width * kFieldBytes;
  if (waiting_.lifted != nullptr) waiting_.lifted += job.rows * job.width;
  waiting_.out.data = job.out.line(job.rows);
}

void TileQuantizer::write_scales() {
  if (plan_.row.wanted) {
    uint8_t* dense = scratch_.row_scales;
    if (is_gemm()) std::fill(dense + tile_.rows * row_blocks(), dense + kSlab * row_blocks(), 0);
    write_row_scales(plan_.geometry, tile_, {dense, row_blocks()}, plan_.row.scales);
  }
  if (plan_.col.wanted) {
    uint8_t* dense = scratch_.col_scales;
    std::fill(dense + ceil_div(tile_.rows, kBlock) * width_, dense + kSlabBlocks * width_, 0);
    write_col_scales(plan_.geometry, tile_, {dense, width_}, plan_.col.scales);
  }
}

EncodeJob TileQuantizer::job_for(Strip strip, BlockScales scales, OutLines data) const {
  const int64_t in_band = strip.row % kBlock * width_;
  if (data.data != nullptr)
    data.data = data.line(tile_.row + strip.row) + tile_.col / values_per_byte(plan_.geometry.format);
  return {.rows = strip.rows,
          .cols = tile_.cols,
          .width = width_,
          .keys = scratch_.keys,
          .lifted = plan_.source.dtype == Dtype::kFloat32 ? scratch_.lifted + in_band : nullptr,
          .fields = plan_.col.wanted ? scratch_.fields + in_band * kFieldBytes : nullptr,
          .scales = scales,
          .out = data,
          .prefetch = {},
          .pack = true,
          .stream = pipeline_.stream};
}

size_t TileQuantizer::scale(const uint16_t* amax, int64_t count, const BlockScales& scales) const {
  return static_cast<size_t>(kernels_.scale_blocks(plan_.geometry.format, plan_.rule, amax, count, scales));
}

}  // namespace gatequant::cpu
