// Finds a band's group on the device.
//
// A group that starts at row s has the bands from s / height + its own number on, as in the plain layout of
// column scales. So every group has a band, even if it has no rows, and its last band may be empty.
#pragma once

#include "cuda/tile.h"

namespace gatequant::cuda {

// Of 2^shift rows each.
GQ_HD int64_t band_count(const Groups& groups, int shift) {
  return groups.ends == nullptr ? (groups.rows + (1 << shift) - 1) >> shift
                                : (groups.rows >> shift) + groups.count;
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
    return !vote_.any(broken);
  }

  GQ_DEVICE const GroupSpan& span() const { return span_; }

  // Makes span() the band's group, or the last one, and returns a tile with the band's rows, if it has any.
  GQ_DEVICE Tile enter(const Groups& groups, int64_t band, int shift) {
    if (groups.ends != nullptr) find(groups, band, shift);
    const int64_t row = span_.start + ((band - (span_.start >> shift) - span_.index) << shift);
    return {row, 0, up_to(1 << shift, greater<int64_t>(span_.end - row, 0)), 0,
            span_.end - row <= 1 << shift};
  }

  GQ_DEVICE void enter_last(const Groups& groups) { find(groups, INT64_MAX, 0); }

 private:
  // Counts the groups that end before the band, and adds up their padded rows.
  GQ_DEVICE void find(const Groups& groups, int64_t band, int shift) {
    GroupSpan passed;
#pragma unroll 1
    for (int64_t group = thread_index(); group < groups.count - 1; group += kTileThreads) {
      if ((groups.end(group) >> shift) + group + 1 > band) break;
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

  Vote vote_;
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

}  // namespace gatequant::cuda
