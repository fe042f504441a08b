// A tile of a source's inputs: from global memory into planes, and from there to each thread.
#pragma once

#include "cuda/glu.h"
#include "cuda/tile.h"

namespace gatequant::cuda {

// The columns of an interleaved x that plane 0 or 1 holds for a tile of pairs.
GQ_DEVICE Tile interleaved_columns(const Tile& pairs, int plane) {
  const int cols = lesser(greater(2 * pairs.cols - plane * kTileCols, 0), kTileCols);
  return {pairs.row, 2 * pairs.col + plane * kTileCols, pairs.rows, cols, pairs.on_edge};
}

GQ_HD constexpr int input_planes(SourceKind kind) {
  switch (kind) {
    case SourceKind::kMatrix: return 1;
    case SourceKind::kGlu: return 2;
    case SourceKind::kGluBackward: return 3;
  }
  __builtin_unreachable();
}

// Copies the gates (or the plain matrix), the ups and grad to a plane each, as far as the source has them.
// `aligned` says that their lines, and the tile, start on wide boundaries.
template <Dtype kDtype>
GQ_DEVICE void start_copies(Plane<kDtype>* planes, const Source& source, SourceKind kind, const Tile& pairs,
                            bool aligned, int first_col = 0) {
  const int count = input_planes(kind);
  const bool interleaved = count > 1 && source.interleaved();
  if (aligned && pairs.is_whole() && !interleaved) {
    start_whole_copy(planes[0], source.gate, pairs.row, pairs.col);
    if (count > 1) start_whole_copy(planes[1], source.up, pairs.row, pairs.col);
  } else if (aligned && pairs.is_whole()) {
    for (int i = 0; i < 2; ++i)
      start_whole_copy(planes[i], source.gate, pairs.row, 2 * pairs.col + i * kTileCols);
  } else {
#pragma unroll 1
    for (int i = 0; i < lesser(count, 2); ++i) {
      start_any_copy(planes[i], i == 0 || interleaved ? source.gate : source.up,
                     interleaved ? interleaved_columns(pairs, i) : pairs, first_col);
    }
    if (count > 2) start_any_copy(planes[2], source.grad, pairs, first_col);
    return;
  }
  if (count > 2) start_whole_copy(planes[2], source.grad, pairs.row, pairs.col);
}

// One thread's eight pairs in one row of the planes.
template <Dtype kDtype>
struct PairSlot {
  int offset;   // of the thread's own chunk of that row, in any plane
  int64_t row;  // in x
  bool inside;  // whether any of the pairs is
  uint8_t* first;
  uint8_t* second;

  GQ_DEVICE Pairs<kDtype> read() const { return {load<Chunk<kDtype>>(first), load<Chunk<kDtype>>(second)}; }
};

// Calls visit(slot) for each eight rows that the tile reaches, in all threads alike.
template <Dtype kDtype, class Visit>
GQ_DEVICE void for_each_slot(Plane<kDtype>* planes, const Source& source, const Tile& pairs, Visit visit) {
  const int col = source.interleaved() ? 2 * own_col() : own_col();
  uint8_t* first = planes[col / kTileCols].at(own_row(), col % kTileCols);
  uint8_t* second = first + (source.interleaved() ? sizeof(Chunk<kDtype>) : sizeof *planes);
  const int own = planes->offset(own_row()) + own_col() * byte_size(kDtype);
  const int rows = own_col() < pairs.cols ? pairs.rows - own_row() : 0;
#pragma unroll 1
  for (int down = 0, offset = 0; down < pairs.rows; down += kRowsAtOnce, offset += planes->kPitchOfEight) {
    visit(PairSlot<kDtype>{own + offset, pairs.row + own_row() + down, down < rows, first + offset,
                           second + offset});
  }
}

}  // namespace gatequant::cuda
