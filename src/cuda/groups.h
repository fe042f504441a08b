// Finds a band's group on the device, and writes what belongs to no tile.
//
// A group that starts at row s has the bands from s / height + its own number on, as in the plain layout of
// column scales. So every group has a band, even if it has no rows, and its last band may be empty.
#pragma once

#include "cuda/tile.h"

namespace gatequant::cuda {

GQ_HD int64_t band_count(const Groups& groups) {
  return groups.ends == nullptr ? ceil_div(groups.rows, kTileRows) : groups.rows / kTileRows + groups.count;
}

// Lives in shared memory. All threads call its functions together.
class GroupFinder {
 public:
  // Comes first. False if the ends break the rules.
  GQ_DEVICE bool start(const Groups& groups) {
    if (thread_index() == 0) span_ = GroupSpan{}.next(groups, groups.rows);
    bool broken = false;
#pragma unroll 1
    for (int64_t group = thread_index(); groups.ends != nullptr && group < groups.count;
         group += kTileThreads) {
      broken |= !groups.is_valid(group);
    }
    return __syncthreads_or(broken) == 0;
  }

  GQ_DEVICE const GroupSpan& span() const { return span_; }

  // Makes span() the band's group, or the last one, and returns a tile with the band's rows, if it has any.
  GQ_DEVICE Tile enter(const Groups& groups, int64_t band) {
    if (groups.ends != nullptr) find(groups, band);
    const int64_t row = span_.start + (band - first_band(span_.start, span_.index)) * kTileRows;
    return {row, 0, up_to(kTileRows, greater<int64_t>(span_.end - row, 0)), 0, span_.end - row <= kTileRows};
  }

  GQ_DEVICE void enter_last(const Groups& groups) { find(groups, INT64_MAX); }

 private:
  GQ_DEVICE static int64_t first_band(uint64_t start, int64_t group) { return start / kTileRows + group; }

  // Counts the groups that end before the band, and adds up their padded rows.
  GQ_DEVICE void find(const Groups& groups, int64_t band) {
    GroupSpan passed;
#pragma unroll 1
    for (int64_t group = thread_index(); group < groups.count - 1; group += kTileThreads) {
      if (first_band(groups.end(group), group + 1) > band) break;
      passed.end = group == 0 ? 0 : groups.end(group - 1);
      passed = passed.next(groups, groups.end(group));
    }
    int64_t sums[] = {passed.index + 1, passed.after.col_data, passed.after.col_scales,
                      passed.after.row_scales};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      for (int apart = 1; apart < kWarp; apart *= 2) sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], apart);
      if (thread_index() % kWarp == 0) sums_[i][thread_index() / kWarp] = sums[i];
    }
    __syncthreads();
    if (thread_index() == 0) {
      const auto total = [&](int i) { return sums_[i][0] + sums_[i][1] + sums_[i][2] + sums_[i][3]; };
      const int64_t group = total(0);
      const GroupSpan previous{
          group - 1, 0, group == 0 ? 0 : groups.end(group - 1), {}, {total(1), total(2), total(3)}};
      span_ = previous.next(groups, groups.end(group));
    }
    __syncthreads();
  }

  GroupSpan span_;
  int64_t sums_[4][kTileWarps];
};

// The first thread blocks of a grid also fill what lies past the last group.
inline constexpr int kFillingBlocks = 1024;

// This warp's share of that, whose index is not below its count if it has none.
GQ_DEVICE Share filling_share() {
  const int block = up_to(kFillingBlocks, int64_t{blockIdx.y} * gridDim.x + blockIdx.x);
  const int blocks = up_to(kFillingBlocks, int64_t{gridDim.y} * gridDim.x);
  return {block * kTileWarps + thread_index() / kWarp, blocks * kTileWarps};
}

// One thread block calls this for each group.
GQ_COLD void finish_group(const Plan& plan, const GroupSpan& span) {
  if (plan.padded_ends != nullptr && thread_index() == 0) {
    plan.padded_ends[span.index] = static_cast<int32_t>(span.after.col_data);
  }
  if (span.index + 1 < plan.groups.count)
    fill(gap_after_group(plan, span), 0, {thread_index() / kWarp, kTileWarps});
}

GQ_COLD void fill_past_groups(const Plan& plan, const GroupSpan& last, Share share) {
  fill(gap_after_group(plan, last), 0, share);
  for_each_final_gap(plan, last, [&](const Gap& gap) { fill(gap, 0, share); });
}

// For broken group ends: NaN scales and weight gradients, and zeros for the rest.
GQ_COLD void refuse_groups(const Plan& plan, Share share) {
  const auto fill_dense = [&](void* data, int64_t bytes, uint32_t pattern) {
    if (data != nullptr) fill({{static_cast<uint8_t*>(data), 0}, 1, bytes}, pattern, share);
  };
  for (int i = 0; i < 2; ++i) {
    const Side& side = i == 0 ? plan.row : plan.col;
    fill_dense(side.scales, side.scale_bytes, kNanScale * 0x01010101U);
    fill({side.data, side.lines, side.line_bytes}, 0, share);
  }
  fill_dense(plan.row_weight_grad, plan.rows * int64_t{sizeof(float)}, kNanBits);
  fill_dense(plan.padded_ends, plan.groups.count * int64_t{sizeof(int32_t)}, 0);
}

}  // namespace gatequant::cuda
