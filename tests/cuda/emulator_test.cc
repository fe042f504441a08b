// That the emulator catches faults, and what only it can see.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/transfers.h"
#include "ops/call.h"
#include "reference/backend.h"
#include "tester/tester.h"

namespace gatequant::test {
namespace {

using namespace cuda;

template <class Kernel>
const char* run_warp(Kernel kernel) {
  return emulator::run(kernel, dim3(1), kWarp, kWarp * kWideBytes);
}

// Between them, these reach every barrier with more work for the block to do after it.
bool all_kernels_match() {
  for (const auto& [call, word, name] : kChoices<CallKind>) {
    for (const auto& [cols, blocks] : {std::pair{300, 1}, {45, 2}}) {
      Case c{.call = call,
             .rows = 70,
             .cols = cols,
             .data = Data::kWide,
             .extra_pitch = 1,
             .max_workers = blocks};
      c.glu.gate = GQ_GATE_INTERLEAVED;
      c.row_weight = true;
      if (call == CallKind::kDequantize || call == CallKind::kFakeQuant) c.mx.axes = GQ_AXES_ROW;
      if (!matches_reference(c)) return false;
      for (int64_t group = 0; group < 200; ++group) c.group_ends.push_back(group / 60 * 23);
      if (!matches_reference(c)) return false;
    }
  }
  for (const CallKind call : {CallKind::kMx, CallKind::kFakeQuant}) {
    Case c = sized(call, 70, 300);
    c.data = Data::kWide;
    c.max_workers = 1;
    c.mx.fmt = GQ_NVFP4;
    if (!matches_reference(c)) return false;
  }
  return true;
}

// Without a barrier the kernel may also crash, so each run has a process of its own.
TEST(EmulatorDeathTest, CatchesEachRemovedBarrier) {
  std::set<std::string> barriers;
  emulator::settings.barriers = &barriers;
  ASSERT_TRUE(all_kernels_match());
  emulator::settings.barriers = nullptr;
  ASSERT_GE(barriers.size(), 10U);
  for (const std::string& barrier : barriers) {
    const auto run_without = [&] {
      emulator::settings.dropped_barrier = barrier;
      std::_Exit(all_kernels_match() ? 0 : 1);
    };
    EXPECT_DEATH(run_without(), "") << barrier << " is not needed, or not missed";
  }
}

TEST(EmulatorDeathTest, CatchesAnOffByOneTail) {
  constexpr int kBytes = 77;
  const GuardedBuffer buffer(kBytes, Guard::kAfter);
  const auto write = [&](int bytes) {
    return run_warp([&] {
      const int first = thread_index() * kWideBytes;
      if (first < bytes) store_bytes(buffer.bytes().data() + first, Wide{}, bytes - first);
    });
  };
  EXPECT_STREQ(write(kBytes), nullptr);
  EXPECT_DEATH(write(kBytes + 1), "");
}

TEST(EmulatorDeathTest, CatchesAWritePastSharedMemory) {
  EXPECT_DEATH(run_warp([] { store(&shared_memory<Wide>() + thread_index() + 1, Wide{}); }), "");
}

TEST(Emulator, CatchesAMisalignedAccess) {
  EXPECT_STREQ(run_warp([] { store(&shared_memory<uint32_t>() + 1, Wide{}); }), "misaligned address");
}

TEST(Emulator, CatchesADivergentShuffle) {
  const auto kernel = [] {
    if (thread_index() > 0) __shfl_xor_sync(kWholeWarp, 0, 1);
  };
  EXPECT_STREQ(run_warp(kernel), "not all threads reached a barrier or shuffle");
}

TEST(Emulator, ACopyArrivesOnlyWhenWaitedFor) {
  const uint32_t source = 7;
  const auto kernel = [&] {
    uint32_t* own = &shared_memory<uint32_t>() + thread_index();
    start_copy<4>(own, &source);
    EXPECT_NE(*own, source);
    finish_copies();
    EXPECT_EQ(*own, source);
  };
  EXPECT_STREQ(run_warp(kernel), nullptr);
}

TEST(Emulator, MaxWorkersCapsTheBlocks) {
  for (const CallKind call : {CallKind::kGluMx, CallKind::kGateGelu, CallKind::kGluQuant}) {
    for (const int32_t cap : {1, 2, 5}) {
      ASSERT_TRUE(matches_reference({.call = call, .rows = 100, .cols = 300, .max_workers = cap}));
      EXPECT_LE(gridDim.x * gridDim.y, static_cast<uint32_t>(cap));
    }
  }
}

// Rows that lie far apart stand in for a large matrix; only their own pages are ever touched.
TEST(Emulator, OffsetsPass32Bits) {
  constexpr int64_t kRows = 40;
  constexpr int64_t kCols = 64;
  constexpr int64_t kPitch = int64_t{1} << 27;
  const GuardedBuffer x_memory(kRows * kPitch, Guard::kAfter);
  const GuardedBuffer y_memory(kRows * kPitch, Guard::kAfter);
  const auto y_rows = [&] {
    std::vector<uint8_t> rows;
    for (int64_t row = 0; row < kRows; ++row) {
      const std::span line = y_memory.bytes().subspan(row * kPitch, kCols);
      rows.insert(rows.end(), line.begin(), line.end());
      std::ranges::fill(line, 0);
    }
    return rows;
  };
  for (int64_t row = 0; row < kRows; ++row)
    fill_bytes(x_memory.bytes().subspan(row * kPitch, 4 * kCols), row);

  gq_tensor x = gq_matrix(x_memory.bytes().data(), GQ_BFLOAT16, kRows, 2 * kCols);
  x.strides[0] = kPitch / 2;
  gq_mx_options mx = gq_mx_defaults();
  mx.axes = GQ_AXES_ROW;
  Call call(presets::glu_mx_quant(&x, nullptr, &mx));
  gq_tensor data = call.describe(Role::kRowData);
  gq_tensor scales = call.describe(Role::kRowScales);
  std::vector<uint8_t> scale_bytes(extent_bytes(scales));
  scales.data = scale_bytes.data();
  data.data = y_memory.bytes().data();
  data.strides[0] = kPitch;
  const Plan& plan = call.plan({{&data, &scales}});
  reference::backend().run(plan, {});
  const std::vector<uint8_t> expected = y_rows();
  ASSERT_STREQ(backend().run(plan, {}), nullptr);
  EXPECT_EQ(y_rows(), expected);
}

}  // namespace
}  // namespace gatequant::test
