// The yardstick: an operator's loads and stores, with no arithmetic.
#pragma once

#include <cstdint>

namespace gatequant::bench {

// Reads `lines` pairs of cache lines from each of two places, and writes `lines` lines to each of two:
// the dual-axis operator's traffic. Both buffers are aligned to a line. Returns the bytes moved.
int64_t move_bytes(const uint8_t* from, uint8_t* to, int64_t lines, int32_t workers);

}  // namespace gatequant::bench
