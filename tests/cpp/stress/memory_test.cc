// Calls at the two times when memory cannot be relied on: when it runs out, and while a thread ends.
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <thread>

#include "api/api_call.h"
#include "stress/heap_meter.h"

namespace gatequant::test {
namespace {

struct Attempt {
  gq_status status;
  bool starved;
};

// On a new thread, which has no scratch memory yet. `failures` requests fail, after `granted` succeed.
Attempt starve(const ApiCall& call, int64_t granted, int64_t failures) {
  Attempt attempt{};
  std::thread([&] {
    const int64_t first = heap_meter.requests + granted;
    heap_meter.fail_until = first + failures;
    heap_meter.fail_from = first;
    attempt = {call.run(), heap_meter.requests > first};
    heap_meter.fail_from = INT64_MAX;
  }).join();
  return attempt;
}

class EachAllocation : public testing::TestWithParam<Op> {};
INSTANTIATE_TEST_SUITE_P(Memory, EachAllocation, testing::ValuesIn(kOps), testing::PrintToStringParamName());

TEST_P(EachAllocation, FailsCleanlyOrIsNotNeeded) {
  const gq_context alone{1, nullptr, nullptr, nullptr};
  const Snapshot expected = Sample(varied(GetParam()), 330, 400).result(&alone);
  int refusals = 0;
  for (const int64_t failures : {1, 1000}) {
    for (int64_t granted = 0;; ++granted) {
      const Sample call(varied(GetParam()), 330, 400);
      const Snapshot before = call.memory();
      const Attempt attempt = starve(call, granted, failures);
      ASSERT_TRUE(attempt.status == GQ_OK || (attempt.starved && attempt.status == GQ_OUT_OF_MEMORY));
      ASSERT_TRUE(call.memory() == (attempt.status == GQ_OK ? expected : before)) << granted;
      if (!attempt.starved) break;
      refusals += attempt.status == GQ_OUT_OF_MEMORY ? 1 : 0;
    }
  }
  EXPECT_EQ(refusals > 0, std::string_view(gq_cpu_isa()) != "reference");
}

TEST(Memory, RefusalWithNoMemoryForItsMessage) {
  Sample call(Op::kGluMx);
  call.glu.gate = 9;
  for (int64_t granted = 0; granted < 4; ++granted) {
    const gq_status status = starve(call, granted, 1000).status;
    EXPECT_TRUE(status == GQ_BAD_VALUE || status == GQ_OUT_OF_MEMORY) << status;
  }
}

// In a new process, so that the pool has yet to start its threads.
void starve_the_pool_and_exit() {
  const Sample call(Op::kGateGelu, 330, 400);
  for (int64_t granted = 0; starve(call, granted, 1000).status != GQ_OK;) ++granted;
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  // The thread that starve() joined may stay in that list for a moment.
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  std::_Exit(call.run() == GQ_OK && threads() > 1 ? 0 : 1);
}

TEST(Memory, PoolRecovers) {
  if (gq_default_workers() == 1 || std::string_view(gq_cpu_isa()) == "reference") GTEST_SKIP();
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(starve_the_pool_and_exit(), testing::ExitedWithCode(0), "");
}

// Objects that were made before a thread's first call are destroyed after the library's own, as are all
// static objects of the main thread. AddressSanitizer sees whether such a call uses freed memory.
TEST(Memory, CallFromAThreadsLastDestructor) {
  struct CallsAtExit {
    Sample* call;
    Snapshot* result;
    ~CallsAtExit() {
      if (call->run() == GQ_OK) *result = call->memory();
    }
  };
  Sample early(Op::kDualAxis);
  Sample late(Op::kDualAxis);
  Snapshot result;
  std::thread([&] {
    thread_local const CallsAtExit at_exit{&late, &result};
    early.result();
  }).join();
  EXPECT_TRUE(result == early.memory());
}

}  // namespace
}  // namespace gatequant::test
