// The Hadamard transform of 16 rows, v @ (diag(d) H16 / 4), and its inverse. `Lanes` has +, - and *, and
// lanes_of(c) makes one. Included as recipes.inc is.

template <bool kInverse>
GQ_RECIPE void hadamard(Lanes (&rows)[kHadamardRows]) {
  constexpr uint32_t kNegative = 0b1101'0111'1110'1000;  // d, with row 0 in the lowest bit
  GQ_UNROLL for (int i = 0; i < kHadamardRows; ++i) {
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
