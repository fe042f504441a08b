// How a matrix is cut into units of work.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/workers.h"
#include "ops/layout.h"

namespace gatequant::cpu {

struct Tile {
  int64_t row;
  int64_t rows;
  int64_t col;
  int64_t cols;
};

// Within one slab of one group, from the top of a band. In the gemm layout, from the top of the slab.
struct GroupTile : Tile {
  GroupSpan span;
};

// Pieces of equal width, in multiples of kSlab so that none shares a swizzled tile or a cache line.
class ColumnSplit {
 public:
  ColumnSplit() = default;
  // No wider than `widest`, and narrower where `rows` of them would leave workers unevenly loaded.
  ColumnSplit(int64_t cols, int64_t widest, int64_t rows, const Workers& workers) : cols_(cols) {
    int64_t pieces = std::max<int64_t>(ceil_div(cols, widest), 1);
    if (rows < 4 * int64_t{workers.count()} && rows * pieces % workers.count() != 0) {
      pieces = round_up(pieces, ceil_div<int64_t>(workers.count(), std::gcd(rows, workers.count())));
    }
    width_ = std::max<int64_t>(round_up(ceil_div(cols, pieces), kSlab), kSlab);
    count_ = ceil_div(cols, width_);
  }

  int64_t count() const { return count_; }

  Tile piece(int64_t index, int64_t row, int64_t rows) const {
    return {row, rows, index * width_, std::min(width_, cols_ - index * width_)};
  }

 private:
  int64_t cols_ = 0;
  int64_t width_ = 0;
  int64_t count_ = 0;
};

// The order of the tiles. Column-major data is best met by going down.
enum class Walk : uint8_t { kAcross, kDown };

// Cuts each group into pieces of rows, and each of those into pieces of columns.
class GroupTiles {
 public:
  // Covers the first `cols` columns.
  GroupTiles(const MxGeometry& g, int64_t cols, int64_t widest, Walk walk, const Workers& workers)
      : walk_(walk), height_(height_for(g, workers)) {
    groups_.reserve(static_cast<size_t>(g.groups.count));
    last_ = for_each_group(g.groups, [&](const GroupSpan& span) {
      groups_.push_back({span, stacks_});
      stacks_ += ceil_div(span.end - span.start, height_);
    });
    split_ = ColumnSplit(cols, widest, stacks_, workers);
  }

  const GroupSpan& last_group() const { return last_; }
  // A stack is the tiles that have the same rows.
  int64_t stacks() const { return stacks_; }
  int64_t tiles_per_stack() const { return split_.count(); }
  int64_t count() const { return stacks_ * split_.count(); }

  // `stack` must exist; `piece` need not.
  GroupTile tile(int64_t stack, int64_t piece) const {
    const auto& [span, first_stack] =
        *(std::ranges::upper_bound(groups_, stack, {}, &Entry::first_stack) - 1);
    const int64_t row = span.start + (stack - first_stack) * height_;
    return {split_.piece(piece, row, std::min(height_, span.end - row)), span};
  }
  GroupTile tile(int64_t index) const {
    if (walk_ == Walk::kDown) return tile(index % stacks_, index / stacks_);
    return tile(index / split_.count(), index % split_.count());
  }

 private:
  struct Entry {
    GroupSpan span;
    int64_t first_stack;
  };

  // Workers slow each other down when they write the same rows, so few rows are cut as fine as can be.
  static int64_t height_for(const MxGeometry& g, const Workers& workers) {
    if (g.layout == Layout::kGemm || workers.count() == 1) return kSlab;
    int64_t height = kSlab;
    while (height > kBlock && g.rows < height * workers.count() * (height == kSlab ? 4 : 1)) height /= 2;
    return height;
  }

  Walk walk_;
  int64_t height_;
  int64_t stacks_ = 0;
  std::vector<Entry> groups_;
  GroupSpan last_{};
  ColumnSplit split_;
};

// Zeroes gaps in pieces that workers can share.
class GapFiller {
 public:
  void add(const Gap& gap) {
    if (gap.lines == 0) return;
    gaps_.push_back({gap, units_});
    units_ += ceil_div(gap.lines * gap.bytes, kPieceBytes);
    bytes_ += gap.lines * gap.bytes;
  }

  int64_t units() const { return units_; }
  int64_t bytes() const { return bytes_; }

  void fill(int64_t unit) const {
    const auto& [gap, first_unit] = *(std::ranges::upper_bound(gaps_, unit, {}, &Entry::first_unit) - 1);
    const int64_t begin = (unit - first_unit) * kPieceBytes;
    int64_t left = std::min(kPieceBytes, gap.lines * gap.bytes - begin);
    for (int64_t line = begin / gap.bytes, offset = begin % gap.bytes; left > 0; ++line, offset = 0) {
      const int64_t bytes = std::min(left, gap.bytes - offset);
      std::fill_n(gap.start.line(line) + offset, bytes, 0);
      left -= bytes;
    }
  }

 private:
  static constexpr int64_t kPieceBytes = 256 * int64_t{1024};

  struct Entry {
    Gap gap;
    int64_t first_unit;
  };

  std::vector<Entry> gaps_;
  int64_t units_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace gatequant::cpu
