// A plan is a checked call: a source, a scheme and its sides, as plain data that a back end runs, or hands to
// a kernel, as it is.
#pragma once

#include "numerics/glu.h"
#include "numerics/scales.h"

namespace gatequant {

// Rows (columns, where the data is column-major) that lie `pitch` bytes apart.
template <class Byte>
struct Lines {
  Byte* data;
  int64_t pitch;

  GQ_HD Byte* line(int64_t index) const { return data + index * pitch; }
};
using InLines = Lines<const uint8_t>;
using OutLines = Lines<uint8_t>;

#define GQ_SOURCE_KINDS(X)        \
  X(matrix, 0, kMatrix, "matrix") \
  X(glu, 1, kGlu, "glu")          \
  X(glu_backward, 2, kGluBackward, "glu_backward")
GQ_DEFINE_CHOICES(SourceKind, GQ_SOURCE_KINDS)

// Where the [rows, cols] matrix that a call quantizes comes from.
struct Source {
  SourceKind kind;
  Dtype dtype;
  GateSide gate_side;
  bool rounds_activation;  // to the dtype, before it meets up
  float clamp;             // of the rounded product, with rounds_activation; infinite for none
  int64_t pairs;           // of gate and up in a row; for kMatrix, its columns
  InLines gate;            // or the matrix itself
  InLines up;              // if interleaved, each is every second value of its lines
  InLines grad;
  const float* row_weight;   // or null
  const float* col_factors;  // what the rounded values are multiplied by in float32, or null
  Glu glu;

  GQ_HD bool interleaved() const { return gate_side == GateSide::kInterleaved; }
  GQ_HD float weight(int64_t row) const { return row_weight != nullptr ? one_nan(row_weight[row]) : 1.0F; }
};

// Rows, as each of the gemm layout's arrays pads them: for one group, or summed over several.
struct PaddedRows {
  int64_t col_data;
  int64_t col_scales;
  int64_t row_scales;
};

// A call with no group ends has one group of all its rows.
struct Groups {
  const void* ends;  // or null
  int64_t count;
  int64_t rows;
  PaddedRows padding;  // powers of two that each group is padded to a multiple of
  bool wide;           // int64, not int32
  bool cover_rows;     // whether the last end must equal `rows`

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

// A matrix, and how it is cut into blocks.
struct Geometry {
  Scheme scheme;
  int64_t rows;
  int64_t cols;
  Groups groups;
  // For two-level scales: what each side has an amax and a global scale for, and how many that makes.
  AmaxScope amax_scope;
  int64_t amax_count;
};

// The way that a side's blocks run.
enum class Axis : uint8_t { kRow, kCol };

enum class ScaleOrder : uint8_t {
  kPlain,     // in the matrix's own order, with one scale in the place of each block
  kPaired,    // the same, but two blocks of a line always lie side by side
  kSwizzled,  // in cuBLAS's tiles, group by group
};

// How one side is stored. plan/layout.h has the addresses.
struct SideLayout {
  Axis axis;
  bool column_major;  // the data, with each group padded
  ScaleOrder scale_order;
  int block_multiple;  // a line's scales are padded to a multiple of this many
  // Only for float32 scales, whose order is kPlain but for these.
  bool one_per_square = false;  // and not one for each of a square block's lines
  bool transposed_scales = false;
  bool packs_groups = false;  // a group's scale rows start where its padded data does
};

// Its pointers may be null where it is empty.
struct Side : SideLayout {
  bool wanted;
  bool hadamard;
  bool as_values;   // the data is the values again, in the source's dtype, and there are no block scales
  int block_shift;  // a place along a line, shifted right by this, is its block's number
  OutLines data;
  int64_t lines;
  int64_t line_bytes;
  uint8_t* scales;
  int64_t scale_bytes;
  int64_t scales_per_row;  // of the row side, padding included
  int64_t scale_rows;      // of float32 scales, padding included, before any transposing
  int64_t scale_cols;
  float* amax;  // for two-level scales, else null
  float* global_scale;
};

// For stochastic rounding.
struct RandomBits {
  const int64_t* seed_on_device;  // or null
  int64_t seed;
  int64_t first_row;  // added to a place in the matrix
  int64_t first_col;

  GQ_HD uint64_t key() const {
    return static_cast<uint64_t>(seed_on_device != nullptr ? *seed_on_device : seed);
  }
};

struct Plan : Geometry {
  Source source;
  Side row;
  Side col;
  int32_t* padded_ends;     // or null
  float* row_weight_grad;   // or null
  const float* given_amax;  // or null, if it is measured
  RandomBits random;

  // Which of random_bytes()'s sides a side draws from.
  GQ_HD uint32_t random_side(Axis axis) const { return axis == Axis::kCol && !scheme.square ? 1 : 0; }
};

struct DequantizePlan : Geometry {
  Side side;  // only read
  Dtype dtype;
  OutLines out;
};

}  // namespace gatequant
