// The Hadamard transform of 16 rows, v @ (diag(d) H16 / 4), and its inverse. Included as recipes.inc is, for
// `Lanes` that have +, - and *, and:
//   lanes_of(c)               c as Lanes
//   clamp_finite(a, bound)    a within ±bound, unless it is an infinity or a NaN

// Finite values first saturate at kMostHadamardInput. A caller that knows them to be smaller may skip that.
template <bool kInverse, bool kSaturate = !kInverse>
GQ_RECIPE void hadamard(Lanes (&rows)[kHadamardRows]) {
  constexpr uint32_t kNegative = 0b1101'0111'1110'1000;  // d, with row 0 in the lowest bit
  GQ_UNROLL for (int i = 0; i < kHadamardRows; ++i) {
    if constexpr (kSaturate) rows[i] = clamp_finite(rows[i], kMostHadamardInput);
    rows[i] = rows[i] * lanes_of(!kInverse && (kNegative >> i & 1) != 0 ? -0.25F : 0.25F);
  }
  GQ_UNROLL for (int distance = 1; distance < kHadamardRows; distance *= 2) {
    GQ_UNROLL for (int i = 0; i < kHadamardRows; ++i) {
      if ((i & distance) != 0) continue;
      const Lanes sum = rows[i] + rows[i + distance];
      rows[i + distance] = rows[i] - rows[i + distance];
      rows[i] = sum;
    }
  }
  GQ_UNROLL for (int i = 0; i < kHadamardRows; ++i) {
    if (kInverse && (kNegative >> i & 1) != 0) rows[i] = rows[i] * lanes_of(-1);
  }
}
