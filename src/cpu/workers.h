// Shares a call's tiles out among threads.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "cpu/float_mode.h"
#include "cpu/kernels.h"

namespace gatequant::cpu {

// Whether a call that moves this many bytes should keep its outputs out of the cache.
inline bool exceeds_cache(int64_t bytes) { return bytes >= int64_t{24} << 20; }

// Streaming stores are slow unless they fill whole cache lines.
inline bool is_line_aligned(OutLines lines) {
  return ((reinterpret_cast<uintptr_t>(lines.data) | static_cast<uintptr_t>(lines.pitch)) &
          (kCacheLine - 1)) == 0;
}

// This thread's T, or null if there is no memory for one. It lasts as long as the thread.
template <class T>
T* thread_scratch() {
  thread_local std::unique_ptr<T> scratch;
  if (scratch == nullptr) scratch.reset(new (std::nothrow) T);
  return scratch.get();
}

class Workers {
 public:
  // `values` is how many the call works through, which decides how many threads pay for themselves.
  Workers(const gq_context& context, int64_t values);

  int32_t count() const { return count_; }

  // Calls work(scratch, unit) for each unit in [0, units). Throws before any if memory is short.
  template <class Scratch, class Work>
  void run(const Kernels& kernels, int64_t units, const Work& work) {
    if (thread_scratch<Scratch>() == nullptr) throw std::bad_alloc();
    deal(units);
    auto task = [&](int32_t worker) {
      auto* scratch = thread_scratch<Scratch>();
      if (scratch == nullptr) return;
      const IeeeFloatMode float_mode;
      // Its own share first, which a repeated call finds in this core's cache; then what others have left.
      for (size_t i = 0; i < shares_.size(); ++i) {
        Share& share = shares_[(static_cast<size_t>(worker) + i) % shares_.size()];
        for (int64_t unit = share.take(); unit < share.end; unit = share.take()) work(*scratch, unit);
      }
      kernels.finish_streaming();
    };
    if (shares_.size() > 1) {
      launch([](void* data, int32_t worker) { (*static_cast<decltype(task)*>(data))(worker); }, &task);
    }
    // With several workers, this finds work left only if none of them had scratch memory.
    task(0);
  }

 private:
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;

    int64_t take() {
      return next.load(std::memory_order_relaxed) < end ? next.fetch_add(1, std::memory_order_relaxed) : end;
    }
  };

  void deal(int64_t units);
  void launch(gq_task task, void* task_data) const;

  const gq_context& context_;
  int32_t count_;
  std::vector<Share> shares_;
};

}  // namespace gatequant::cpu
