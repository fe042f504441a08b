// Lets a loop write a row of an output in whole vectors, whatever the row's length and alignment.
#pragma once

#include "cpu/simd/primitives.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// A row of whole steps is written in place. Any other is staged, and so is one that should be streamed
// but is not made of whole cache lines: its lines then follow a little behind the loop.
class RowWriter {
 public:
  // A loop writes kStepValues at a time, of up to 4 bytes each.
  static constexpr int64_t kMaxStep = kStepValues * sizeof(float);

  struct Staging {
    alignas(kCacheLine) uint8_t bytes[kMaxRun * sizeof(float) + kMaxStep];
  };

  // `step` is a power of two.
  HWY_INLINE RowWriter(uint8_t* row, int64_t bytes, int64_t step, bool stream, Staging& staging)
      : row_(row),
        bytes_(bytes),
        head_(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(row) % kCacheLine)) {
    stream = stream && kHasStreaming && bytes >= 4 * kCacheLine;
    const bool whole = (bytes & (step - 1)) == 0;
    stream_in_place_ = stream && whole && head_ == 0 && bytes % kCacheLine == 0;
    target_ = stream_in_place_ || (whole && !stream) ? row : staging.bytes;
    if (stream && !stream_in_place_) {
      streamed_ = head_;
      __builtin_prefetch(row, 1);
      __builtin_prefetch(row + bytes - 1, 1);
    }
  }

  template <class D>
  HWY_INLINE void put(hn::Vec<D> v, D d, int64_t at) const {
    HWY_NAMESPACE::put(v, d, target_ + at, stream_in_place_);
  }

  // Says that the row's first `bytes` have been put.
  HWY_INLINE void reach(int64_t bytes) { stream_up_to(bytes - kLag); }

  HWY_INLINE void finish() {
    if (target_ == row_) return;
    if (streamed_ == kNotStreaming) return copy(0, bytes_);
    stream_up_to(bytes_);
    copy(0, head_);
    copy(streamed_, bytes_);
  }

 private:
  // Far enough that the stores have left the queue, from which a load across two cannot be served.
  static constexpr int64_t kLag = kMaxStep;
  static constexpr int64_t kNotStreaming = INT64_MAX / 2;

  HWY_INLINE void stream_up_to(int64_t end) {
    for (; HWY_UNLIKELY(streamed_ + kCacheLine <= end); streamed_ += kCacheLine) {
      for (int64_t i = 0; i < kCacheLine; i += kBytes) {
        hn::Stream(hn::LoadU(du8, target_ + streamed_ + i), du8, row_ + streamed_ + i);
      }
    }
  }

  HWY_INLINE void copy(int64_t begin, int64_t end) const {
    copy_bytes(target_ + begin, end - begin, row_ + begin);
  }

  // Out of line, or GCC would use a string instruction that is slow to start.
  static HWY_NOINLINE void copy_bytes(const uint8_t* from, int64_t count, uint8_t* to) {
    memcpy(to, from, static_cast<size_t>(count));
  }

  uint8_t* row_;
  int64_t bytes_;
  int64_t head_;  // the bytes before the first whole cache line
  uint8_t* target_;
  bool stream_in_place_;
  int64_t streamed_ = kNotStreaming;
};

// Prefetches along one row, a step at a time.
class Prefetcher {
 public:
  HWY_INLINE Prefetcher(const Prefetch& ahead, int64_t row)
      : next_(ahead.rows.line(row)), bytes_(ahead.bytes) {}

  HWY_INLINE void step() {
    prefetch(next_, bytes_);
    next_ += bytes_;
  }

 private:
  const uint8_t* next_;
  int64_t bytes_;
};

#define GQ_FOR_STEP(i, lanes) _Pragma("GCC unroll 16") for (int64_t i = 0; (i) < kStepValues; (i) += (lanes))

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
