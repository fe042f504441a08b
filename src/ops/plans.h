// A plan is a checked call: plain data that a back end runs, or hands to a kernel, as it is.
#pragma once

#include <cstddef>

#include "numerics/glu.h"
#include "numerics/scales.h"

namespace gatequant {

enum class Stage : uint8_t { kIdentity, kGlu, kGluBackward };
enum class GateSide : uint8_t {
  kLeft = GQ_GATE_LEFT,
  kRight = GQ_GATE_RIGHT,
  kInterleaved = GQ_GATE_INTERLEAVED,
};
enum class Axes : uint8_t { kBoth = GQ_AXES_BOTH, kRow = GQ_AXES_ROW, kCol = GQ_AXES_COL };
enum class Layout : uint8_t { kPlain = GQ_LAYOUT_PLAIN, kPaired = GQ_LAYOUT_PAIRED, kGemm = GQ_LAYOUT_GEMM };

// A band is the 32 rows of a column block. A slab is four bands: the height of a swizzled scale tile.
// Both start afresh in each group.
inline constexpr int kSlabBlocks = 4;
inline constexpr int kSlab = kSlabBlocks * kBlock;

// Rows (columns, where the layout is column-major) that lie `pitch` bytes apart.
template <class Byte>
struct Lines {
  Byte* data;
  int64_t pitch;

  GQ_HD Byte* line(int64_t index) const { return data + index * pitch; }
};
using InLines = Lines<const uint8_t>;
using OutLines = Lines<uint8_t>;

// The [rows, cols] matrix that a call quantizes, as a function of its inputs.
struct Source {
  Stage stage;
  Dtype dtype;
  GateSide gate;
  int64_t rows;
  int64_t cols;
  InLines x;
  InLines grad;             // kGluBackward only
  const float* row_weight;  // or null
  Glu glu;

  // The gate and up pairs in a row of x.
  GQ_HD int64_t pairs() const { return stage == Stage::kGluBackward ? cols / 2 : cols; }
  GQ_HD int64_t gate_col(int64_t pair) const {
    if (gate == GateSide::kInterleaved) return 2 * pair;
    return gate == GateSide::kLeft ? pair : pairs() + pair;
  }
  GQ_HD int64_t up_col(int64_t pair) const {
    if (gate == GateSide::kInterleaved) return 2 * pair + 1;
    return gate == GateSide::kLeft ? pairs() + pair : pair;
  }
  GQ_HD float weight(int64_t row) const { return row_weight != nullptr ? one_nan(row_weight[row]) : 1.0F; }
};

// A call with no group ends has one group of all its rows.
struct Groups {
  const void* ends;  // or null
  int64_t count;
  int64_t rows;
  bool wide;        // int64, not int32
  bool cover_rows;  // whether the last end must equal `rows`

  GQ_HD int64_t end(int64_t group) const {
    if (ends == nullptr) return rows;
    return wide ? static_cast<const int64_t*>(ends)[group] : static_cast<const int32_t*>(ends)[group];
  }
  // Ends in CPU memory are checked before a plan is made; a GPU kernel must ask this of each.
  GQ_HD bool is_valid(int64_t group) const {
    const int64_t start = group == 0 ? 0 : end(group - 1);
    const int64_t least = cover_rows && group == count - 1 ? rows : 0;
    return end(group) >= greater(start, least) && end(group) <= rows;
  }
};

// One axis of an MX result. Its pointers may be null where it is empty.
template <class Byte>
struct MxSide {
  bool wanted;
  Lines<Byte> data;
  Byte* scales;
  int64_t scale_bytes;
};

struct MxGeometry {
  Format format;
  Layout layout;
  int64_t rows;
  int64_t cols;
  int64_t padded_rows;  // of the gemm layout's column side
  Groups groups;
};

struct MxPlan {
  Source source;
  MxGeometry geometry;
  ScaleRule rule;
  Rounding rounding;
  MxSide<uint8_t> row;
  MxSide<uint8_t> col;
  int32_t* padded_ends;    // or null
  float* row_weight_grad;  // or null
};

struct GateGeluPlan {
  Source source;
  const float* scale;
  float clamp;  // infinite for none
  OutLines out;
};

struct GluQuantPlan {
  Source source;
  RowFormat format;
  bool blocked;         // a scale for each kWideBlock columns, not each row
  const float* smooth;  // or null
  OutLines data;
  float* scales;

  GQ_HD int64_t scales_per_row() const { return blocked ? ceil_div(source.cols, kWideBlock) : 1; }
};

struct DequantizePlan {
  MxGeometry geometry;
  Axes axis;  // kRow or kCol
  MxSide<const uint8_t> side;
  Dtype dtype;
  OutLines out;
};

}  // namespace gatequant
