#include "cpu/workers.h"

#include <algorithm>

#include "cpu/thread_pool.h"

namespace gatequant::cpu {
namespace {

// A few microseconds of work: about what it costs to hand work to a thread that is awake.
constexpr int64_t kValuesPerWorker = 24 * int64_t{1024};

int32_t worker_limit(const gq_context& context) {
  if (context.max_workers == 0) return available_cores();
  // The caller's threads are the caller's to count. More of our own than there are cores only slow down.
  return context.parallel_for != nullptr ? context.max_workers
                                         : std::min(context.max_workers, available_cores());
}

}  // namespace

Workers::Workers(const gq_context& context, int64_t values)
    : context_(context),
      count_(static_cast<int32_t>(std::clamp<int64_t>(values / kValuesPerWorker, 1, worker_limit(context)))) {
}

void Workers::finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

void Workers::deal(int64_t units) {
  const int64_t count = std::min<int64_t>(count_, units);
  if (count > 1) many_shares_ = std::vector<Share>(static_cast<size_t>(count));
  shares_ = {count > 1 ? many_shares_.data() : &only_share_, static_cast<size_t>(count)};
  int64_t first = 0;
  for (int64_t i = 0; i < count; ++i) {
    Share& share = shares_[static_cast<size_t>(i)];
    share.next.store(first, std::memory_order_relaxed);
    first += (units - first) / (count - i);
    share.end = first;
  }
}

void Workers::launch(gq_task task, void* task_data) const {
  const auto count = static_cast<int32_t>(shares_.size());
  if (context_.parallel_for != nullptr) {
    context_.parallel_for(context_.user_data, count, task, task_data);
  } else {
    run_with_helpers(count, task, task_data);
  }
}

}  // namespace gatequant::cpu
