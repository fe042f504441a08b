// Philox4x32, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
//
// Included as recipes.inc is. A `Word` is 64 bits, of which only the low 32 count. It has ^, and:
//   word_of(c)        c as a Word
//   product(a, c)     all 64 bits of a's low half times c
//   high_half(a)      a >> 32

struct Counter {
  Word word[4];
};

// Seven rounds are the fewest that the paper finds to pass BigCrush.
template <int kRounds = 7>
GQ_RECIPE Counter philox(uint64_t key, Counter counter) {
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
  GQ_UNROLL for (int round = 0; round < kRounds; ++round) {
    const Word first = product(counter.word[0], 0xD2511F53);
    const Word second = product(counter.word[2], 0xCD9E8D57);
    counter = {{high_half(second) ^ counter.word[1] ^ word_of(low_key), second,
                high_half(first) ^ counter.word[3] ^ word_of(high_key), first}};
    low_key += 0x9E3779B9;
    high_key += 0xBB67AE85;
  }
  return counter;
}

// The random bytes of columns [16 * sixteen, 16 * sixteen + 16) of a row, in little-endian order. `side` is 0
// or 1.
GQ_RECIPE Counter random_bytes(uint64_t seed, uint32_t side, uint64_t row, Word sixteen) {
  return philox(seed,
                {{sixteen, word_of(static_cast<uint32_t>(row)), word_of(static_cast<uint32_t>(row >> 32)),
                  high_half(sixteen) ^ word_of(side << 31)}});
}
