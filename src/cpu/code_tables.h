// Tables that turn MX encoding into byte arithmetic.
//
// A power-of-two scale changes only a value's exponent, so the mantissa's part can be looked up.
// With b mantissa bits in the element, every rounding boundary, in subnormal binades too, lies on one of
// 2^(b+1) marks in a binade, and a tie on a mark always goes the same way. A value's *slot* is the last
// mark that it counts as past: -1 if it is exactly on the first and ties there go down.
//
// Let t count binades up from the block's cutoff, at and under which all rounds to 0, and u = t * 2^b. Then
//   the code, if subnormal   = subnormal_codes[u + slot / 2 - 2^b]
//   the code, if normal      = u + (slot + 1) / 2 - (b + 1) * 2^b          (slot / 2 when truncating)
// and the one that does not apply is never the larger. Both sums are offset so that a saturating
// addition stops at the table's last entry and at the largest code.
#pragma once

#include <array>

#include "numerics/scales.h"

namespace gatequant::cpu {

// A block's cutoff is this far below its scale byte.
constexpr int cutoff_depth(Element element) {
  return traits(element).mantissa_bits + 2 - traits(element).min_exponent;
}

constexpr int subnormal_entries(Element element) { return traits(element).mantissa_bits > 2 ? 32 : 16; }

struct CodeTables {
  template <size_t kSize>
  using Table = std::array<uint8_t, kSize>;

  Table<16> tie_goes_down;  // by mark
  // By slot, less their value at slot -1, which is the base.
  Table<16> index_step;
  Table<16> code_step;
  uint8_t index_base;
  uint8_t code_base;
  // The same, base included, by a key's 7 mantissa bits. Not for rounding to floor, which needs the sign.
  Table<128> index_by_mantissa;
  Table<128> code_by_mantissa;
  // The table ends at the end of this array, and zeros come before it.
  Table<64> subnormal_codes;
};

// Floor truncates here; the encoder then adds one to the negative values that are not exact.
constexpr CodeTables make_code_tables(Element element, Rounding rounding) {
  const FormatTraits t = traits(element);
  const int b = t.mantissa_bits;
  const int entries = subnormal_entries(element);
  const bool truncate = rounding == Rounding::kFloor;
  CodeTables tables{};
  tables.index_base = static_cast<uint8_t>(256 - entries - (1 << b) - 1);
  tables.code_base = static_cast<uint8_t>(255 - t.largest_code - ((b + 1) << b) - (truncate ? 1 : 0));
  for (int mark = 0; mark < 2 << b; ++mark) {
    // A mark is a tie where its lowest set bit is the first to be dropped; the next bit up decides.
    const int significand = (2 << b) + mark;
    const bool even = (significand & 2 * (significand & -significand)) == 0;
    tables.tie_goes_down[mark] = rounding == Rounding::kRint && even ? 1 : 0;
    tables.index_step[mark] = static_cast<uint8_t>(mark / 2 + 1);
    tables.code_step[mark] = static_cast<uint8_t>((mark + (truncate ? 2 : 1)) / 2);
  }
  for (int mantissa = 0; mantissa < 128; ++mantissa) {
    const int mark = mantissa >> (6 - b);
    const int slot = mark - (mantissa == mark << (6 - b) ? tables.tie_goes_down[mark] : 0);
    tables.index_by_mantissa[mantissa] = tables.index_base + (slot < 0 ? 0 : tables.index_step[slot]);
    tables.code_by_mantissa[mantissa] = tables.code_base + (slot < 0 ? 0 : tables.code_step[slot]);
  }
  for (int i = 0; i < entries; ++i) {
    const uint32_t just_past = ((kScaleBias + 1 - cutoff_depth(element)) << 23) + (i << (23 - b)) + 1;
    tables.subnormal_codes[64 - entries + i] =
        static_cast<uint8_t>(lesser(round_magnitude(t, rounding, just_past, 0), 1U << b));
  }
  return tables;
}

template <Element kElement, Rounding kRounding>
inline constexpr CodeTables kCodeTables = make_code_tables(kElement, kRounding);

}  // namespace gatequant::cpu
