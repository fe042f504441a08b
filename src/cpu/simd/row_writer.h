// Lets a loop write a row of an output in whole vectors, whatever the row's length and alignment.
#pragma once

#include "cpu/simd/primitives.h"

HWY_BEFORE_NAMESPACE();
namespace gatequant::cpu::HWY_NAMESPACE {

// Whole steps are written in place, and a last short one is staged. So is all of a row that should be
// streamed but is not made of whole cache lines: its lines then follow a little behind the loop.
class RowWriter {
 public:
  // A loop writes kStepValues at a time, of up to 4 bytes each.
  static constexpr int64_t kMaxStep = kStepValues * sizeof(float);

  struct Staging {
    alignas(kCacheLine) uint8_t bytes[kMaxRun * sizeof(float) + kMaxStep];
  };

  // `step` is a power of two.
  HWY_INLINE RowWriter(uint8_t* row, int64_t bytes, int64_t step, bool stream, Staging& staging)
      : row_(row), bytes_(bytes), staged_(staging.bytes), in_place_(bytes & -step) {
    if (stream && kHasStreaming && bytes >= 4 * kCacheLine) {
      const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(row) % kCacheLine);
      stream_in_place_ = in_place_ == bytes && head == 0 && bytes % kCacheLine == 0;
      if (!stream_in_place_) {
        in_place_ = 0;
        head_ = streamed_ = head;
        __builtin_prefetch(row, 1);
        __builtin_prefetch(row + bytes - 1, 1);
      }
    }
    target_ = in_place_ > 0 ? row : staged_;
  }

  template <class D>
  HWY_INLINE void put(hn::Vec<D> v, D d, int64_t at) const {
    HWY_NAMESPACE::put(v, d, target_ + at, stream_in_place_);
  }

  // Says that the row's first `bytes` have been put.
  HWY_INLINE void reach(int64_t bytes) {
    if (HWY_LIKELY(bytes < in_place_)) return;
    target_ = staged_;
    stream_up_to(bytes - kLag);
  }

  HWY_INLINE void finish() {
    if (streamed_ != kNotStreaming) {
      stream_up_to(bytes_);
      copy(0, head_);
      copy(streamed_, bytes_);
    } else if (GQ_AVX512) {
      // Masked stores are quicker, except beside a line that was streamed.
      for (int64_t i = in_place_; i < bytes_; i += kBytes)
        put_up_to(hn::LoadU(du8, staged_ + i), row_ + i, bytes_ - i, false);
    } else if (in_place_ < bytes_) {
      copy(in_place_, bytes_);
    }
  }

 private:
  // Far enough that the stores have left the queue, from which a load across two cannot be served.
  static constexpr int64_t kLag = kMaxStep;
  static constexpr int64_t kNotStreaming = INT64_MAX / 2;

  HWY_INLINE void stream_up_to(int64_t end) {
    for (; kHasStreaming && streamed_ + kCacheLine <= end; streamed_ += kCacheLine) {
      for (int64_t i = 0; i < kCacheLine; i += kBytes) {
        hn::Stream(hn::LoadU(du8, staged_ + streamed_ + i), du8, row_ + streamed_ + i);
      }
    }
  }

  HWY_INLINE void copy(int64_t begin, int64_t end) const {
    copy_bytes(staged_ + begin, end - begin, row_ + begin);
  }

  // Out of line, or GCC would use a string instruction that is slow to start.
  static HWY_NOINLINE void copy_bytes(const uint8_t* from, int64_t count, uint8_t* to) {
    memcpy(to, from, static_cast<size_t>(count));
  }

  uint8_t* row_;
  int64_t bytes_;
  uint8_t* staged_;
  int64_t in_place_;  // the bytes that need no staging
  uint8_t* target_;
  bool stream_in_place_ = false;
  int64_t head_ = 0;  // the bytes before the first whole cache line
  int64_t streamed_ = kNotStreaming;
};

// Prefetches along one row, a step at a time.
class Prefetcher {
 public:
  HWY_INLINE Prefetcher(const Prefetch& ahead, int64_t row)
      : next_(ahead.rows.line(row)), bytes_(ahead.bytes) {}

  HWY_INLINE void step() {
    // Not a loop, whose taken branches would slow the lighter steps. A step has at most 4 lines.
    if (HWY_LIKELY(bytes_ > 0)) prefetch(next_, kCacheLine);
    if (HWY_LIKELY(bytes_ > kCacheLine)) prefetch(next_ + kCacheLine, kCacheLine);
    if (HWY_UNLIKELY(bytes_ > 2 * kCacheLine)) prefetch(next_ + 2 * kCacheLine, 2 * kCacheLine);
    next_ += bytes_;
  }

 private:
  const uint8_t* next_;
  int64_t bytes_;
};

#define GQ_FOR_STEP(i, lanes) _Pragma("GCC unroll 16") for (int64_t i = 0; (i) < kStepValues; (i) += (lanes))

}  // namespace gatequant::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
