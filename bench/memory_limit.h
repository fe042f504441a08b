// What the memory bus allows: a call's loads and stores, with no arithmetic.
#pragma once

#include <cstdint>

namespace gatequant::bench {

// Bytes read and written for each value.
struct Traffic {
  int64_t reads;
  int64_t writes;
};

inline constexpr int64_t kValuesMovedAtOnce = 64 * int64_t{1024};

// `values` is a multiple of kValuesMovedAtOnce, and both buffers start on a cache line.
void move_bytes(const uint8_t* from, uint8_t* to, int64_t values, Traffic traffic, int32_t workers);

}  // namespace gatequant::bench
