#include "cpu/tile_quantizer.h"

#include <bit>

#include "cpu/tile_scales.h"

namespace gatequant::cpu {

TileQuantizer::TileQuantizer(const MxPipeline& pipeline, Scratch& scratch)
    : pipeline_(pipeline), kernels_(pipeline.kernels), plan_(pipeline.plan), scratch_(scratch) {}

void TileQuantizer::quantize(const GroupTile& tile, Position next) {
  tile_ = tile;
  next_ = next;
  width_ = round_up(tile.cols, is_gemm() ? kSlab : kVectorBytes);
  strip_rows_ =
      std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(kStripValues / width_)), 1, kBlock);
  for (int64_t band = 0; band < tile.rows; band += kBlock) {
    const int64_t end = std::min(band + kBlock, tile.rows);
    if (plan_.col.wanted) std::fill_n(scratch_.col_amax, width_, 0);
    for (int64_t row = band; row < end; row += strip_rows_)
      quantize_strip(row, std::min(strip_rows_, end - row));
    if (plan_.col.wanted) end_band(band, end - band);
  }
  write_scales();
  if (plan_.col.wanted && is_gemm()) write_column_major();
}

void TileQuantizer::finish() { encode_waiting_rows(INT64_MAX, {}); }

void TileQuantizer::quantize_strip(int64_t row, int64_t rows) {
  const int64_t later_row = row + strip_rows_;
  const Position later =
      later_row < tile_.rows
          ? Position{tile_.row + later_row, tile_.col}
          : Position{next_.row + (later_row - tile_.rows) / strip_rows_ * strip_rows_, next_.col};
  Prefetch prefetch = pipeline_.key_maker.deferred(later, tile_.cols);
  if (waiting_.rows > 0) {
    // The two sides each prefetch half of every row.
    prefetch.bytes /= 2;
    encode_waiting_rows((row % kBlock + rows) * width_ + kMinRun, prefetch);
    prefetch.rows.data += width_ / kVectorBytes * prefetch.bytes;
  }

  make_keys(row, rows, later);
  kernels_.measure(scratch_.keys, rows * width_, width_, plan_.row.wanted ? scratch_.row_amax : nullptr,
                   plan_.col.wanted ? scratch_.col_amax : nullptr);
  const BlockScales scales{scratch_.row_scales + row * row_blocks(), scratch_.row_floors};
  const EncodeLoop loop = plan_.row.wanted
                              ? pipeline_.encoders.rows[scale(scratch_.row_amax, rows * row_blocks(), scales)]
                              : pipeline_.encoders.parts_only;
  EncodeJob job = job_for(row, rows, scales, plan_.row.data);
  job.prefetch = prefetch;
  loop(job);
}

void TileQuantizer::make_keys(int64_t first, int64_t rows, Position later) {
  for (int64_t row = first; row < first + rows; ++row, ++later.row) {
    uint16_t* keys = scratch_.keys + (row - first) * width_;
    pipeline_.key_maker.make(
        scratch_.source,
        {.first = {tile_.row + row, tile_.col},
         .count = tile_.cols,
         .later = later,
         .keys = keys,
         .lifted = scratch_.lifted + row % kBlock * width_,
         .weight_sums = plan_.row_weight_grad != nullptr ? scratch_.weight_sums[row] : nullptr});
    std::fill(keys + tile_.cols, keys + width_, 0);
  }
  std::fill(scratch_.keys + rows * width_, scratch_.keys + round_up(rows * width_, kStripMultiple), 0);
}

void TileQuantizer::end_band(int64_t row, int64_t rows) {
  finish();
  const BlockScales scales{scratch_.col_scales + row / kBlock * width_, scratch_.col_floors};
  waiting_loop_ = pipeline_.encoders.columns[scale(scratch_.col_amax, width_, scales)];
  waiting_ = job_for(row, rows, scales, is_gemm() ? OutLines{} : plan_.col.data);
  values_freed_ = 0;
  if (is_gemm()) {
    waiting_.out = {scratch_.col_codes + row * kCodePitch, kCodePitch};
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
  waiting_.parts += job.rows * job.width * pipeline_.encoders.part_bytes;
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

void TileQuantizer::write_column_major() {
  finish();
  const OutLines codes{scratch_.col_codes, kCodePitch};
  const int64_t padded_rows = round_up(tile_.rows, kBlock);
  for (int64_t row = tile_.rows; row < padded_rows; ++row) std::fill_n(codes.line(row), width_, 0);
  const int64_t lines = padded_rows / packed();
  if (packed() == 2) kernels_.pack_lines(codes, lines, tile_.cols);
  const CodePlace place = code_place(plan_.geometry, Axes::kCol, tile_.span, tile_.row, tile_.col);
  const OutLines out{plan_.col.data.line(place.line) + place.index / packed(), plan_.col.data.pitch};
  kernels_.transpose({codes.data, codes.pitch}, lines, tile_.cols, out,
                     pipeline_.stream && is_line_aligned(out) && lines % kCacheLine == 0);
}

EncodeJob TileQuantizer::job_for(int64_t row, int64_t rows, BlockScales scales, OutLines data) const {
  const int64_t in_band = row % kBlock * width_;
  if (data.data != nullptr) data.data = data.line(tile_.row + row) + tile_.col / packed();
  return {.rows = rows,
          .cols = tile_.cols,
          .width = width_,
          .keys = scratch_.keys,
          .lifted = plan_.source.dtype == Dtype::kFloat32 ? scratch_.lifted + in_band : nullptr,
          .parts = plan_.col.wanted ? scratch_.parts + in_band * pipeline_.encoders.part_bytes : nullptr,
          .scales = scales,
          .out = data,
          .prefetch = {},
          .pack = true,
          .stream = pipeline_.stream && is_line_aligned(data)};
}

size_t TileQuantizer::scale(const uint16_t* amax, int64_t count, const BlockScales& scales) const {
  return static_cast<size_t>(kernels_.scale_blocks(plan_.geometry.format, plan_.rule, amax, count, scales));
}

}  // namespace gatequant::cpu
