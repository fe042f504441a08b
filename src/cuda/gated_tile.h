// A tile of gate and up pairs: from x into two planes, and from there to each thread.
#pragma once

#include "cuda/glu.h"
#include "cuda/tile.h"

namespace gatequant::cuda {

// The columns of x that plane 0 or 1 holds for a tile of pairs. Plane 0's come first in x.
GQ_DEVICE Tile columns_of_x(const Source& source, const Tile& pairs, int plane) {
  if (source.gate != GateSide::kInterleaved) {
    return {pairs.row, pairs.col + plane * source.pairs(), pairs.rows, pairs.cols, pairs.on_edge};
  }
  const int cols = lesser(greater(2 * pairs.cols - plane * kTileCols, 0), kTileCols);
  return {pairs.row, 2 * pairs.col + plane * kTileCols, pairs.rows, cols, pairs.on_edge};
}

template <Dtype kDtype>
GQ_DEVICE void start_pair_copies(Plane<kDtype>* planes, const Source& source, const Tile& pairs,
                                 int first_col = 0) {
  const bool interleaved = source.gate == GateSide::kInterleaved;
  if (pairs.is_whole() &&
      start_whole_copies<2>(planes, source.x, pairs.row, interleaved ? 2 * pairs.col : pairs.col,
                            interleaved ? kTileCols : source.pairs())) {
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 2; ++i) start_any_copy(planes[i], source.x, columns_of_x(source, pairs, i), first_col);
}

// One thread's eight pairs in one row of the planes.
template <Dtype kDtype>
struct PairSlot {
  int sweep;
  int64_t row;  // in x
  bool inside;  // whether any of the pairs is
  uint8_t* first;
  uint8_t* second;

  GQ_DEVICE Pairs<kDtype> read() const { return {load<Chunk<kDtype>>(first), load<Chunk<kDtype>>(second)}; }
  GQ_DEVICE void write(const Pairs<kDtype>& pairs) const {
    store(first, pairs.first);
    store(second, pairs.second);
  }
};

// Calls visit(slot) for each sweep that the tile reaches, in all threads alike.
template <Dtype kDtype, class Visit>
GQ_DEVICE void for_each_slot(Plane<kDtype>* planes, const Source& source, const Tile& pairs, Visit visit) {
  const bool interleaved = source.gate == GateSide::kInterleaved;
  const int col = interleaved ? 2 * own_col() : own_col();
  const int gate_plane = source.gate == GateSide::kRight ? 1 : col / kTileCols;
  uint8_t* first = planes[gate_plane].at(0, own_row(), col % kTileCols);
  uint8_t* second =
      interleaved ? first + sizeof(Chunk<kDtype>) : planes[1 - gate_plane].at(0, own_row(), col);
  const int rows = own_col() < pairs.cols ? pairs.rows - own_row() : 0;
#pragma unroll 1
  for (int sweep = 0; sweep * kSweepRows < pairs.rows; ++sweep) {
    const int offset = sweep * Plane<kDtype>::kSweepPitch;
    visit(PairSlot<kDtype>{sweep, pairs.row + own_row() + sweep * kSweepRows, sweep * kSweepRows < rows,
                           first + offset, second + offset});
  }
}

}  // namespace gatequant::cuda
