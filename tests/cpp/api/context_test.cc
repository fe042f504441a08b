// Bytes do not depend on who runs a call: schedulers, worker limits, float modes, callers or processes.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <functional>
#include <latch>
#include <numeric>
#include <random>
#include <thread>

#include "api/api_call.h"

namespace gatequant::test {
namespace {

// Large enough to be worth several threads.
constexpr int64_t kRows = 330;
constexpr int64_t kCols = 1100;

constexpr gq_context kOneWorker{1, nullptr, nullptr, nullptr};

using Task = std::function<void(int32_t)>;
using Scheduler = std::function<void(int32_t, const Task&)>;

gq_context context_for(Scheduler& scheduler, int32_t max_workers) {
  const auto parallel_for = [](void* self, int32_t count, gq_task task, void* task_data) {
    (*static_cast<Scheduler*>(self))(count, [=](int32_t i) { task(task_data, i); });
  };
  return {max_workers, parallel_for, &scheduler, nullptr};
}

void thread_each(int32_t count, const Task& task) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int32_t i = 0; i < count; ++i) threads.emplace_back(task, i);
}

bool has_threads() { return std::string_view(gq_cpu_isa()) != "reference"; }

// Rounds upward and flushes subnormal inputs and results to zero, on this thread and those it starts.
class OddFloatMode {
 public:
  OddFloatMode() {
    std::fegetenv(&saved_);
    std::fenv_t flushing = saved_;
#ifdef __x86_64__
    flushing.__mxcsr |= 0x8040;
#else
    flushing.__fpcr |= 1U << 24;
#endif
    std::fesetenv(&flushing);
    std::fesetround(FE_UPWARD);
  }
  ~OddFloatMode() { std::fesetenv(&saved_); }

  static bool in_force() {
    const volatile float subnormal = 0x1p-140F;
    const volatile float one = 1;
    return subnormal * 0x1p100F == 0 && one + 0x1p-40F > 1;
  }

 private:
  std::fenv_t saved_{};
};

class EachContext : public testing::TestWithParam<Op> {
 protected:
  Sample call_{varied(GetParam()), kRows, kCols};
  const Snapshot expected_ = call_.result(&kOneWorker);
};

INSTANTIATE_TEST_SUITE_P(Context, EachContext, testing::ValuesIn(kOps), testing::PrintToStringParamName());

TEST_P(EachContext, PoolWithAnyWorkerLimit) {
  for (const int32_t limit : {0, 2, 7, INT32_MAX}) {
    const gq_context context{limit, nullptr, nullptr, nullptr};
    EXPECT_TRUE(call_.result(&context) == expected_) << limit;
  }
}

TEST_P(EachContext, SchedulerInAnyOrder) {
  int calls = 0;
  Scheduler shuffled = [&](int32_t count, const Task& task) {
    std::vector<int32_t> order(count);
    std::iota(order.rbegin(), order.rend(), 0);
    if (calls++ > 0) std::shuffle(order.begin(), order.end(), std::mt19937(calls));
    std::ranges::for_each(order, task);
  };
  const gq_context context = context_for(shuffled, 8);
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_TRUE(call_.result(&context) == expected_);
  EXPECT_EQ(calls > 0, has_threads());
}

TEST_P(EachContext, SchedulerGetsNoMoreTasksThanTheLimit) {
  for (const int32_t limit : {1, 2, 3}) {
    Scheduler counting = [&](int32_t count, const Task& task) {
      EXPECT_LE(count, limit);
      thread_each(count, task);
    };
    const gq_context context = context_for(counting, limit);
    EXPECT_TRUE(call_.result(&context) == expected_);
  }
}

TEST_P(EachContext, FloatModeOfTheCaller) {
  const OddFloatMode mode;
  ASSERT_TRUE(OddFloatMode::in_force());
  EXPECT_TRUE(call_.result(&kOneWorker) == expected_);
  EXPECT_TRUE(call_.result() == expected_);
  EXPECT_TRUE(OddFloatMode::in_force());
}

TEST_P(EachContext, FloatModeOfTheSchedulersThreads) {
  Scheduler odd = [](int32_t count, const Task& task) {
    thread_each(count, [&](int32_t i) {
      const OddFloatMode mode;
      task(i);
      EXPECT_TRUE(OddFloatMode::in_force());
    });
  };
  const gq_context context = context_for(odd, 3);
  EXPECT_TRUE(call_.result(&context) == expected_);
}

#ifdef __x86_64__
TEST_P(EachContext, CallerThatTrapsFloatExceptions) {
  feenableexcept(FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW | FE_DIVBYZERO);
  const Snapshot result = call_.result();
  fedisableexcept(FE_ALL_EXCEPT);
  EXPECT_TRUE(result == expected_);
}
#endif

TEST(Context, CallFromInsideAScheduler) {
  Sample outer(Op::kDualAxis, kRows, kCols);
  Sample inner(Op::kGluQuant, kRows, kCols);
  const Snapshot expected_outer = outer.result();
  const Snapshot expected_inner = inner.result();
  Scheduler nesting = [&](int32_t count, const Task& task) {
    for (int32_t i = 0; i < count; ++i) {
      task(i);
      EXPECT_TRUE(inner.result() == expected_inner);
    }
  };
  const gq_context context = context_for(nesting, 2);
  EXPECT_TRUE(outer.result(&context) == expected_outer);
}

TEST(Context, SchedulerThatThrows) {
  if (!has_threads()) GTEST_SKIP();
  Scheduler failing = [](int32_t, const Task&) { throw std::runtime_error("no threads left"); };
  const gq_context context = context_for(failing, 2);
  EXPECT_EQ(Sample(Op::kDualAxis, kRows, kCols).run(&context), GQ_SYSTEM_ERROR);
  EXPECT_STREQ(gq_last_error(), "no threads left");
}

// Two callers for each operator contend for the pool, and each must see its own error messages.
TEST(Context, ManyCallersAtOnce) {
  constexpr int32_t kCallers = 14;
  constexpr int kRounds = 12;
  std::latch ready(kCallers);
  thread_each(kCallers, [&](int32_t caller) {
    Sample call(kOps[caller % kOps.size()], kRows / 2 + caller, kCols, caller);
    ready.arrive_and_wait();
    const Snapshot expected = call.result(&kOneWorker);
    for (int round = 0; round < kRounds; ++round) {
      const gq_context refused{-1 - caller, nullptr, nullptr, nullptr};
      EXPECT_EQ(call.run(&refused), GQ_BAD_VALUE);
      const gq_context context{round % 4, nullptr, nullptr, nullptr};
      EXPECT_TRUE(call.result(&context) == expected) << call.op;
      EXPECT_TRUE(
          std::string(gq_last_error()).starts_with("max_workers is " + std::to_string(-1 - caller) + ','));
    }
  });
}

// The parent forks while another of its threads has the pool.
TEST(Fork, ChildCanCall) {
  const gq_context context{3, nullptr, nullptr, nullptr};
  Sample call(Op::kDualAxis, kRows, kCols);
  Sample busy(Op::kGateGelu, kRows, kCols);
  const Snapshot expected = call.result(&context);
  ASSERT_EQ(busy.run(&context), GQ_OK);
  const std::jthread background([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_EQ(busy.run(&context), GQ_OK);
  });
  for (int repeat = 0; repeat < 8; ++repeat) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);
      _exit(call.result(&context) == expected ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
  EXPECT_TRUE(call.result(&context) == expected);
}

}  // namespace
}  // namespace gatequant::test
