// A tile is a band's 32 rows by 128 columns. A block of 128 threads works on it in shared memory.
#pragma once

#include "cuda/chunk.h"

namespace gatequant::cuda {

inline constexpr int kTileCols = 128;
inline constexpr int kTileThreads = 128;
inline constexpr int kTileWarps = kTileThreads / kWarp;
// Enough blocks on a multiprocessor that some always have loads in flight while others compute.
inline constexpr int kResidentTiles = 6;

// Copying and activating give half a warp to a row, a chunk to each thread, and eight rows to a sweep.
// A warp keeps its rows throughout, so those stages need no barrier across the block.
inline constexpr int kRowThreads = kTileCols / kLanes;
inline constexpr int kSweepRows = kTileThreads / kRowThreads;

GQ_DEVICE int own_row() { return thread_index() / kRowThreads; }
GQ_DEVICE int own_col() { return thread_index() % kRowThreads * kLanes; }

// Where a tile lies in its matrix, and how much of it is inside.
struct Tile {
  int64_t row;
  int64_t col;
  int rows;
  int cols;
  bool on_edge = false;  // at least where it ends its band or its group

  GQ_DEVICE bool is_whole() const { return rows == kBlock && cols == kTileCols; }
};

GQ_DEVICE int64_t first_block(const Tile& tile) { return tile.col >> 5; }
GQ_DEVICE int64_t band_in(const GroupSpan& span, const Tile& tile) { return (tile.row - span.start) >> 5; }

// Tile `index` of a band that is `cols` wide.
GQ_DEVICE Tile tile_in(const Tile& band, int64_t index, int64_t cols) {
  const int64_t left = cols - index * kTileCols;
  const bool last = left <= kTileCols;
  return {band.row, index * kTileCols, band.rows, last ? static_cast<int>(left) : kTileCols,
          band.on_edge || last};
}

// One tile's values. The padding puts eight neighbouring rows, and rows that are 16 apart, in different
// banks.
template <Dtype kDtype>
struct alignas(kWideBytes) Plane {
  static constexpr int kRowBytes = kTileCols * byte_size(kDtype);
  static constexpr int kPitch = kRowBytes + kWideBytes;
  static constexpr int kSweepPitch = kSweepRows * kPitch + 2 * kWideBytes;

  uint8_t bytes[kBlock / kSweepRows * kSweepPitch];

  // Of a row from the first row of any sweep.
  GQ_DEVICE static int offset(uint32_t row) {
    return row / kSweepRows * kSweepPitch + row % kSweepRows * kPitch;
  }
  GQ_DEVICE uint8_t* at(int row, int col) { return bytes + offset(row) + col * byte_size(kDtype); }
  GQ_DEVICE uint8_t* at(int sweep, int row, int col) {
    return bytes + sweep * kSweepPitch + row * kPitch + col * byte_size(kDtype);
  }
};

// This thread's part of copying `rows` rows of `bytes` each, in units of 16, 4 or 2 bytes.
template <Dtype kDtype, int kUnit>
GQ_DEVICE void copy_rows(uint8_t* to, InLines from, int rows, int bytes) {
  constexpr int kStep = kRowThreads * kUnit;
  constexpr int kSteps = Plane<kDtype>::kRowBytes / kStep;
  const int start = thread_index() % kRowThreads * kUnit;
  const uint8_t* source = from.line(own_row()) + start;
  to += start;
  const int wanted = bytes - start;
#pragma unroll 1
  for (int row = own_row(); row < rows; row += kSweepRows) {
    if constexpr (kUnit == 2) {
      uint16_t values[kSteps];
#pragma unroll
      for (int i = 0; i < kSteps; ++i)
        values[i] = i * kStep < wanted ? load<uint16_t>(source + i * kStep) : 0;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i * kStep < wanted) store(to + i * kStep, values[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i * kStep < wanted) start_copy<kUnit>(to + i * kStep, source + i * kStep);
      }
    }
    source += kSweepRows * from.pitch;
    to += Plane<kDtype>::kSweepPitch;
  }
}

template <Dtype kDtype>
GQ_COLD void copy_any_rows(uint8_t* to, InLines from, int rows, int bytes) {
  const uint32_t misalignment =
      low_bits(to) | low_bits(from.data) | static_cast<uint32_t>(from.pitch) | bytes;
  if (misalignment % kWideBytes == 0) {
    copy_rows<kDtype, kWideBytes>(to, from, rows, bytes);
  } else if (kDtype == Dtype::kFloat32 || misalignment % 4 == 0) {
    copy_rows<kDtype, 4>(to, from, rows, bytes);
  } else {
    copy_rows<kDtype, 2>(to, from, rows, bytes);
  }
}

// Starts to copy a tile of `matrix` to the plane's columns from `first_col` on. The rest stays as it was.
template <Dtype kDtype>
GQ_DEVICE void start_any_copy(Plane<kDtype>& plane, InLines matrix, const Tile& tile, int first_col) {
  constexpr int kSize = byte_size(kDtype);
  copy_any_rows<kDtype>(plane.at(0, own_row(), first_col),
                        {matrix.line(tile.row) + tile.col * kSize, matrix.pitch}, tile.rows,
                        tile.cols * kSize);
}

// Starts to copy kCount whole tiles that lie `apart` columns from each other, unless they are not aligned.
template <int kCount, Dtype kDtype>
GQ_DEVICE bool start_whole_copies(Plane<kDtype>* planes, InLines matrix, int64_t row, int64_t col,
                                  int64_t apart) {
  constexpr int kSize = byte_size(kDtype);
  const uint32_t start = threadIdx.x % kRowThreads * kWideBytes;
  const uint8_t* from = matrix.line(row + own_row()) + col * kSize + start;
  if ((low_bits(matrix.data) | static_cast<uint32_t>(matrix.pitch | (col | apart) * kSize)) % kWideBytes != 0)
    return false;
  uint8_t* to = planes->at(0, own_row(), 0) + start;
#pragma unroll
  for (int sweep = 0; sweep < kBlock / kSweepRows; ++sweep) {
#pragma unroll
    for (int byte = 0; byte < Plane<kDtype>::kRowBytes; byte += kRowThreads * kWideBytes) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        start_copy<kWideBytes>(to + i * sizeof *planes + byte, from + i * apart * kSize + byte);
      }
    }
    from += kSweepRows * matrix.pitch;
    to += Plane<kDtype>::kSweepPitch;
  }
  return true;
}

template <Dtype kDtype>
GQ_DEVICE void start_tile_copy(Plane<kDtype>& plane, InLines matrix, const Tile& tile, int first_col = 0) {
  if (tile.is_whole() && start_whole_copies<1>(&plane, matrix, tile.row, tile.col, 0)) return;
  start_any_copy(plane, matrix, tile, first_col);
}

// After this, a warp can read its own rows.
GQ_DEVICE void finish_tile_copies() {
  finish_copies();
  __syncwarp();
}

// Zeroes this thread's chunks where they lie outside the tile.
template <Dtype kDtype>
GQ_DEVICE void clear_outside(Plane<kDtype>& plane, const Tile& tile) {
  if (tile.is_whole()) return;
#pragma unroll 1
  for (int sweep = 0; sweep < kBlock / kSweepRows; ++sweep) {
    const int inside = sweep * kSweepRows + own_row() < tile.rows ? tile.cols - own_col() : 0;
    if (inside >= kLanes) continue;
    uint8_t* at = plane.at(sweep, own_row(), own_col());
    Chunk<kDtype> chunk{};
    if (inside > 0) {
      chunk = load<Chunk<kDtype>>(at);
      keep_first_bits(chunk, inside * byte_size(kDtype) * 8);
    }
    store(at, chunk);
  }
}

// Writes the plane to its tile of `matrix`.
template <Dtype kDtype>
GQ_DEVICE void write_tile(OutLines matrix, const Tile& tile, Plane<kDtype>& plane) {
  constexpr int kSize = byte_size(kDtype);
  constexpr int kPerStore = kWideBytes / kSize;
#pragma unroll 1
  for (int row = own_row(); row < tile.rows; row += kSweepRows) {
    uint8_t* line = matrix.line(tile.row + row) + tile.col * kSize;
#pragma unroll
    for (int first = 0; first < kTileCols; first += kRowThreads * kPerStore) {
      const int col = first + thread_index() % kRowThreads * kPerStore;
      if (col < tile.cols)
        store_bytes(line + col * kSize, load<Wide>(plane.at(row, col)), (tile.cols - col) * kSize);
    }
  }
}

// ---- Runs: the 16 neighbouring codes that a thread reads or writes at once, two to a tile ----

inline constexpr int kRun = 2 * kLanes;
inline constexpr int kRunsPerThread = kBlock * kTileCols / kRun / kTileThreads;

// Where a run starts in its tile.
struct Run {
  int row;
  int col;
};

// Along a row. Eight threads fill a 128-byte line with FP8.
GQ_DEVICE Run run_across(int index) {
  constexpr int kPerRow = kTileCols / kRun;
  return {index * (kTileThreads / kPerRow) + thread_index() / kPerRow, thread_index() % kPerRow * kRun};
}

// Down a column. Two threads fill a 32-byte sector with FP8.
GQ_DEVICE Run run_down(int index) {
  return {thread_index() % 2 * kRun, index * (kTileThreads / 2) + thread_index() / 2};
}

}  // namespace gatequant::cuda
