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

// Pieces of equal width, in multiples of kSlab so that none shares a swizzled tile or a cache line.
class ColumnSplit {
 public:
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
  int64_t width() const { return width_; }
  Tile piece(int64_t index, int64_t row, int64_t rows) const {
    return {row, rows, index * width_, std::min(width_, cols_ - index * width_)};
  }

 private:
  int64_t cols_;
  int64_t width_;
  int64_t count_;
};

// All groups' slabs, numbered from the top.
class Slabs {
 public:
  explicit Slabs(const Groups& groups) {
    spans_.reserve(static_cast<size_t>(groups.count));
    for_each_group(groups, [&](const GroupSpan& span) { spans_.push_back(span); });
  }

  const std::vector<GroupSpan>& groups() const { return spans_; }
  int64_t count() const { return spans_.back().slabs_before + spans_.back().slabs(); }

  const GroupSpan& group_of(int64_t slab) const {
    return *(std::ranges::upper_bound(spans_, slab, {}, &GroupSpan::slabs_before) - 1);
  }

  Tile tile(int64_t slab, const ColumnSplit& split, int64_t piece) const {
    const GroupSpan& span = group_of(slab);
    const int64_t row = span.start + (slab - span.slabs_before) * kSlab;
    return split.piece(piece, row, std::min<int64_t>(kSlab, span.end - row));
  }

 private:
  std::vector<GroupSpan> spans_;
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
