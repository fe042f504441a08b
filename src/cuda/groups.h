// Finds a band's group on the device. Bands are numbered through all groups, and a block takes those that
// its y index selects.
#pragma once

#include "cuda/tile.h"

namespace gatequant::cuda {

// No split of the rows has more bands than this.
inline int64_t most_bands(const Groups& groups) {
  if (groups.ends == nullptr) return ceil_div(groups.rows, kBlock);
  return lesser(groups.rows, groups.rows / kBlock + groups.count);
}

// Lives in shared memory. Each thread has a segment of consecutive groups, and the table holds what
// lies before each segment, so its size is the same for any number of groups.
class GroupTable {
 public:
  // All threads call this first. It returns false, to all, if the ends break the rules.
  GQ_DEVICE bool build(const Groups& groups) {
    if (groups.ends != nullptr) return scan(groups);
    if (thread_index() == 0) current_ = last_ = {0, 0, groups.rows, 0, 0};
    __syncthreads();
    return true;
  }

  GQ_DEVICE const GroupSpan& last() const { return last_; }

  GQ_DEVICE const GroupSpan& current() const { return current_; }
  GQ_DEVICE int64_t bands() const { return last_.bands_before + last_.bands(); }

  // All threads call this together. It makes the band's group current, and returns a tile with its rows.
  GQ_DEVICE Tile enter_band(const Groups& groups, int64_t band) {
    if (groups.ends != nullptr) find(groups, band);
    const int64_t row = current_.start + (band - current_.bands_before) * kBlock;
    return {row, 0, up_to(kBlock, current_.end - row), 0, current_.end - row <= kBlock};
  }

  // Calls visit(span) for each group in a thread's segment. For calls with group ends.
  template <class Visit>
  GQ_DEVICE void for_each_in_segment(const Groups& groups, int segment, Visit visit) const {
    walk(groups, segment, before_[segment], visit);
  }

 private:
  struct Counts {
    int64_t bands;
    int64_t slabs;

    GQ_DEVICE Counts operator+(const Counts& other) const {
      return {bands + other.bands, slabs + other.slabs};
    }
  };

  template <class Visit>
  GQ_DEVICE static void walk(const Groups& groups, int segment, Counts before, Visit visit) {
    const int64_t length = ceil_div(groups.count, kTileThreads);
    const int64_t first = segment * length;
    const int64_t end = lesser(first + length, groups.count);
    if (first >= end) return;
    const int64_t start = first == 0 ? 0 : groups.end(first - 1);
    GroupSpan span{first - 1, start, start, before.bands, before.slabs};
#pragma unroll 1
    for (int64_t group = first; group < end; ++group) {
      span = span.next(groups.end(group));
      visit(span);
    }
  }

  GQ_DEVICE bool scan(const Groups& groups) {
    const int thread = thread_index();
    bool broken = false;
#pragma unroll 1
    for (int64_t group = thread; group < groups.count; group += kTileThreads)
      broken |= !groups.is_valid(group);
    if (__syncthreads_or(broken) != 0) return false;

    Counts total{};
    walk(groups, thread, {},
         [&](const GroupSpan& span) { total = total + Counts{span.bands(), span.slabs()}; });
    const Counts own = total;
    Counts before{};
#pragma unroll 1
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const Counts other{__shfl_xor_sync(kWholeWarp, total.bands, distance),
                         __shfl_xor_sync(kWholeWarp, total.slabs, distance)};
      if ((thread & distance) != 0) before = before + other;
      total = total + other;
    }
    if (thread % kWarp == 0) warp_totals_[thread / kWarp] = total;
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < thread / kWarp; ++warp) before = before + warp_totals_[warp];
    before_[thread] = before;
    if (thread == kTileThreads - 1) before_[kTileThreads] = before + own;
    walk(groups, thread, before, [&](const GroupSpan& span) {
      if (span.index == groups.count - 1) last_ = span;
    });
    __syncthreads();
    return true;
  }

  // The thread whose segment has the band tells the others.
  GQ_DEVICE void find(const Groups& groups, int64_t band) {
    const int thread = thread_index();
    __syncthreads();
    if (before_[thread].bands <= band && band < before_[thread + 1].bands) {
      for_each_in_segment(groups, thread, [&](const GroupSpan& span) {
        if (span.bands_before <= band) current_ = span;
      });
    }
    __syncthreads();
  }

  GroupSpan current_;
  GroupSpan last_;
  Counts warp_totals_[kTileWarps];
  Counts before_[kTileThreads + 1];
};

// The first blocks of a grid also fill the bytes that belong to no tile.
inline constexpr int kFillingBlocks = 1024;

// This warp's share of that, whose index is not below its count if it has none.
GQ_DEVICE Share filling_share() {
  const int block = up_to(kFillingBlocks, int64_t{blockIdx.y} * gridDim.x + blockIdx.x);
  const int blocks = up_to(kFillingBlocks, int64_t{gridDim.y} * gridDim.x);
  return {block * kTileWarps + thread_index() / kWarp, blocks * kTileWarps};
}

}  // namespace gatequant::cuda
