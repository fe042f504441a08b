#include "cpu/key_quantizer.h"
#include "cpu/row_worker.h"
#include "cpu/strip_worker.h"

namespace gatequant::cpu {
namespace {

GapFiller gaps_of(const Plan& plan) {
  GapFiller gaps;
  const GroupSpan last =
      for_each_group(plan.groups, [&](const GroupSpan& span) { gaps.add(gap_after_group(plan, span)); });
  // Rows with no columns have no tiles, but may still have a scale or a gradient, which is 0.
  for_each_final_gap(plan, plan.cols > 0 ? last : GroupSpan{}, [&](const Gap& gap) { gaps.add(gap); });
  return gaps;
}

template <class Worker>
void run_workers(const Kernels& kernels, const Plan& plan, const gq_context& context) {
  const Source& source = plan.source;
  const GapFiller gaps = gaps_of(plan);
  const int64_t values = plan.groups.end(plan.groups.count - 1) * plan.cols;
  const int64_t bytes_read = byte_size(source.dtype) * (source.kind == SourceKind::kMatrix ? 1 : 2);
  const bool stream = exceeds_cache(values * (bytes_read + (plan.scheme.block == kMxBlock ? 2 : 1)));
  // Half of a value's cost is its activation, which gives two values in the backward pass.
  Workers workers(context, (source.kind == SourceKind::kGlu ? values : values / 2) + gaps.bytes() / 8);
  const Tiles tiles(plan.groups, Worker::tiling(plan, workers), workers);
  const int64_t per_unit = tiles.per_unit();
  const int64_t units = tiles.count() / per_unit;

  using Scratch = typename Worker::Scratch;
  workers.run<Scratch>(units + gaps.units(), [&](Scratch& scratch, UnitQueue& queue) {
    Worker worker(kernels, plan, stream, scratch);
    while (const std::optional<int64_t> unit = queue.take()) {
      if (*unit >= units) gaps.fill(*unit - units);
      for (int64_t i = 0; *unit < units && i < per_unit; ++i) worker.run(tiles, *unit * per_unit + i);
    }
    worker.finish();
  });
  if (plan.padded_ends == nullptr) return;
  for_each_group(plan.groups, [&](const GroupSpan& span) {
    plan.padded_ends[span.index] = static_cast<int32_t>(span.after.col_data);
  });
}

}  // namespace

void quantize(const Kernels& kernels, const Plan& plan, const gq_context& context) {
  switch (plan.scheme.scale) {
    case ScaleKind::kPowerOfTwo: return run_workers<StripWorker<KeyQuantizer>>(kernels, plan, context);
    case ScaleKind::kFloat:
    case ScaleKind::kGiven: return run_workers<RowWorker>(kernels, plan, context);
  }
}

}  // namespace gatequant::cpu
