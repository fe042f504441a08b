#include "cpu/drivers.h"
#include "cpu/tile_quantizer.h"

namespace gatequant::cpu {
namespace {

GapFiller gaps_of(const MxPlan& plan) {
  GapFiller gaps;
  const GroupSpan last = for_each_group(
      plan.geometry.groups, [&](const GroupSpan& span) { gaps.add(gap_after_group(plan, span)); });
  for_each_final_gap(plan, last, [&](const Gap& gap) { gaps.add(gap); });
  return gaps;
}

void quantize_tile(TileQuantizer& quantizer, const GroupTiles& tiles, int64_t index) {
  const Tile next = tiles.tile(std::min(index + 1, tiles.count() - 1));
  quantizer.quantize(tiles.tile(index), {next.row, next.col});
}

// A row weight's gradient is summed in a fixed order, so one worker takes all of a row.
void quantize_stack(TileQuantizer& quantizer, TileQuantizer::Scratch& scratch, const GroupTiles& tiles,
                    int64_t stack, float* row_weight_grad) {
  const Tile first = tiles.tile(stack, 0);
  for (int64_t row = 0; row < first.rows; ++row) std::ranges::fill(scratch.weight_sums[row], 0.0F);
  for (int64_t piece = 0; piece < tiles.tiles_per_stack(); ++piece) {
    quantize_tile(quantizer, tiles, stack * tiles.tiles_per_stack() + piece);
  }
  for (int64_t row = 0; row < first.rows; ++row) {
    row_weight_grad[first.row + row] = fold_partial_sums(scratch.weight_sums[row]);
  }
}

}  // namespace

void drive(const Kernels& kernels, const MxPlan& plan, const gq_context& context) {
  const MxGeometry& g = plan.geometry;
  const GapFiller gaps = gaps_of(plan);
  const int64_t values = g.groups.end(g.groups.count - 1) * g.cols;
  const int64_t bytes_per_value =
      byte_size(plan.source.dtype) * (plan.source.stage == Stage::kIdentity ? 1 : 2) + 2;
  const MxPipeline pipeline{kernels, plan, KeyMaker(kernels, plan.source),
                            kernels.encoders(g.format, plan.rounding),
                            exceeds_cache(values * bytes_per_value)};
  Workers workers(context, values + gaps.bytes() / 8);
  const GroupTiles tiles(g, kMaxTileWidth, workers);
  const bool by_stack = plan.row_weight_grad != nullptr;
  const int64_t units = by_stack ? tiles.stacks() : tiles.count();

  workers.run<TileQuantizer::Scratch>(
      units + gaps.units(), [&](TileQuantizer::Scratch& scratch, UnitQueue& queue) {
        TileQuantizer quantizer(pipeline, scratch);
        while (const std::optional<int64_t> unit = queue.take()) {
          if (*unit >= units) {
            gaps.fill(*unit - units);
          } else if (by_stack) {
            quantize_stack(quantizer, scratch, tiles, *unit, plan.row_weight_grad);
          } else {
            quantize_tile(quantizer, tiles, *unit);
          }
        }
        quantizer.finish();
      });
  if (plan.padded_ends == nullptr) return;
  for_each_group(g.groups, [&](const GroupSpan& span) {
    plan.padded_ends[span.index] = static_cast<int32_t>(span.padded_end());
  });
}

}  // namespace gatequant::cpu
