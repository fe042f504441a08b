#include "cpu/drivers.h"
#include "cpu/key_maker.h"
#include "cpu/tile_quantizer.h"
#include "numerics/row_sum.h"

namespace gatequant::cpu {
namespace {

class MxWorker {
 public:
  struct Scratch {
    KeyScratch source;
    TileQuantizer::Scratch lead;
    TileQuantizer::Scratch twin;
    alignas(kCacheLine) float weight_sums[kSlab][kSumLanes];
  };

  MxWorker(const MxPipeline& pipeline, const KeyMaker& key_maker, const GroupTiles& tiles, Scratch& scratch)
      : plan_(pipeline.plan),
        key_maker_(key_maker),
        tiles_(tiles),
        scratch_(scratch),
        lead_(pipeline, scratch.lead),
        twin_(pipeline, scratch.twin) {}

  void quantize_tile(int64_t index) {
    const GroupTile tile = tiles_.tile(index);
    // What this worker will most likely do afterwards.
    const Tile next = tiles_.tile(std::min(index + 1, tiles_.count() - 1));
    GroupTile twin = tile;
    twin.col += key_maker_.lead_cols();
    twin.cols = std::clamp<int64_t>(plan_.geometry.cols - twin.col, 0, tile.cols);
    lead_.begin_tile(tile);
    if (twin.cols > 0) twin_.begin_tile(twin);

    const int64_t height = lead_.strip_rows();
    for (int64_t row = 0; row < tile.rows; row += height) {
      const Position later = row + height < tile.rows ? Position{tile.row + row + height, tile.col}
                                                      : Position{next.row, next.col};
      quantize_strip(tile, twin.cols, {row, std::min(height, tile.rows - row)}, later);
    }
  }

  // A row weight's gradient is summed in a fixed order, so one worker takes all of a row.
  void quantize_stack(int64_t stack) {
    const int64_t first = stack * tiles_.tiles_per_stack();
    const Tile tile = tiles_.tile(stack, 0);
    for (int64_t row = 0; row < tile.rows; ++row) std::ranges::fill(scratch_.weight_sums[row], 0.0F);
    for (int64_t piece = 0; piece < tiles_.tiles_per_stack(); ++piece) quantize_tile(first + piece);
    for (int64_t row = 0; row < tile.rows; ++row) {
      plan_.row_weight_grad[tile.row + row] = fold_partial_sums(scratch_.weight_sums[row]);
    }
  }

  void finish() {
    lead_.finish();
    twin_.finish();
  }

 private:
  void quantize_strip(const Tile& tile, int64_t twin_cols, Strip strip, Position later) {
    lead_.open(strip, key_maker_.deferred(later, tile.cols));
    if (twin_cols > 0) twin_.open(strip, {});
    for (int64_t row = strip.row; row < strip.row + strip.rows; ++row, ++later.row) {
      key_maker_.make(
          scratch_.source,
          {.first = {tile.row + row, tile.col},
           .count = tile.cols,
           .keys = lead_.keys(strip, row),
           .later = later,
           .twin_count = twin_cols,
           .twin_keys = twin_cols > 0 ? twin_.keys(strip, row) : KeyRow{},
           .weight_sums = plan_.row_weight_grad != nullptr ? scratch_.weight_sums[row] : nullptr});
    }
    lead_.close(strip);
    if (twin_cols > 0) twin_.close(strip);
  }

  const MxPlan& plan_;
  const KeyMaker& key_maker_;
  const GroupTiles& tiles_;
  Scratch& scratch_;
  TileQuantizer lead_;
  TileQuantizer twin_;
};

GapFiller gaps_of(const MxPlan& plan) {
  GapFiller gaps;
  const GroupSpan last = for_each_group(
      plan.geometry.groups, [&](const GroupSpan& span) { gaps.add(gap_after_group(plan, span)); });
  for_each_final_gap(plan, last, [&](const Gap& gap) { gaps.add(gap); });
  return gaps;
}

}  // namespace

void drive(const Kernels& kernels, const MxPlan& plan, const gq_context& context) {
  const MxGeometry& g = plan.geometry;
  const GapFiller gaps = gaps_of(plan);
  const int64_t values = g.groups.end(g.groups.count - 1) * g.cols;
  const int64_t bytes_per_value =
      byte_size(plan.source.dtype) * (plan.source.stage == Stage::kIdentity ? 1 : 2) + 2;
  const MxPipeline pipeline{kernels, plan, kernels.encoders(g.format, plan.rounding),
                            exceeds_cache(values * bytes_per_value)};
  const KeyMaker key_maker(kernels, plan.source);
  // Half of a value's cost is its activation, which gives two values in the backward pass.
  Workers workers(context, (plan.source.stage == Stage::kGlu ? values : values / 2) + gaps.bytes() / 8);

  const bool by_stack = plan.row_weight_grad != nullptr;
  // See ColumnWriter.
  const bool joins_groups = g.layout == Layout::kGemm && plan.col.wanted && g.groups.count > 1;
  const bool has_twins = key_maker.lead_cols() < g.cols;
  const GroupTiles tiles(g, key_maker.lead_cols(), has_twins ? kMaxRun / 2 : kMaxRun,
                         joins_groups && !by_stack ? Walk::kDown : Walk::kAcross, workers);
  const int64_t units = by_stack ? tiles.stacks() : tiles.count();

  workers.run<MxWorker::Scratch>(units + gaps.units(), [&](MxWorker::Scratch& scratch, UnitQueue& queue) {
    MxWorker worker(pipeline, key_maker, tiles, scratch);
    while (const std::optional<int64_t> unit = queue.take()) {
      if (*unit >= units) {
        gaps.fill(*unit - units);
      } else if (by_stack) {
        worker.quantize_stack(*unit);
      } else {
        worker.quantize_tile(*unit);
      }
    }
    worker.finish();
  });
  if (plan.padded_ends == nullptr) return;
  for_each_group(g.groups, [&](const GroupSpan& span) {
    plan.padded_ends[span.index] = static_cast<int32_t>(span.padded_end());
  });
}

}  // namespace gatequant::cpu
