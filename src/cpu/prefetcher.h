// Fetches the next piece of input while the loops work on this one. Only one loop of a pipeline reads
// the input, so without this the memory bus would idle during the others.
#pragma once

#include <cstdint>

namespace gatequant::cpu {

inline constexpr int64_t kCacheLine = 64;

struct ByteRun {
  const uint8_t* begin;
  const uint8_t* end;
};

// Small enough for a loop to keep a copy in registers.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const ByteRun* runs, const ByteRun* runs_end) : runs_(runs), runs_end_(runs_end) {}

  template <int kLines>
  [[gnu::always_inline]] void fetch() {
    if (at_ >= end_) [[unlikely]] {
      if (runs_ == runs_end_) return;
      at_ = reinterpret_cast<uintptr_t>(runs_->begin) & ~uintptr_t{kCacheLine - 1};
      end_ = reinterpret_cast<uintptr_t>(runs_->end);
      ++runs_;
    }
    for (int i = 0; i < kLines; ++i, at_ += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);  // NOLINT(performance-no-int-to-ptr)
    }
  }

 private:
  uintptr_t at_ = 0;
  uintptr_t end_ = 0;
  const ByteRun* runs_ = nullptr;
  const ByteRun* runs_end_ = nullptr;
};

}  // namespace gatequant::cpu
