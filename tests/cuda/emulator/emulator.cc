// The checked longjmp refuses to jump between stacks.
#undef _FORTIFY_SOURCE

#include "emulator.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <deque>
#include <filesystem>
#include <vector>

#include "cuda/device_limits.h"
#include "tester/guarded_buffer.h"

namespace gatequant::emulator {
namespace {

using cuda::kWarp;

constexpr int kMostThreads = 1024;
constexpr uint8_t kPoison = 0xFF;

enum class State : uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Fiber {
  test::GuardedBuffer stack{128 << 10, test::Guard::kBefore};
  jmp_buf resume{};
  bool started = false;
  State state = State::kDone;
  std::source_location site;
  uint64_t offered = 0;  // to a shuffle or a vote
  uint64_t received = 0;
  int distance = 0;
  std::vector<Copy> copies;
};

struct Machine {
  std::deque<Fiber> fibers;
  test::GuardedBuffer shared{cuda::kMostSharedBytes, test::Guard::kAfter};
  std::span<uint8_t> block_shared;
  const std::function<void()>* kernel = nullptr;
  Fiber* current = nullptr;
  jmp_buf scheduler{};
  const char* fault = nullptr;
};

Machine machine;

// swapcontext() makes a system call, so it only starts a fiber; _longjmp() does all later switches.
[[gnu::noinline]] void yield(State state) {
  machine.current->state = state;
  if (_setjmp(machine.current->resume) == 0) _longjmp(machine.scheduler, 1);
}

void fiber_main() {
  for (;;) {
    (*machine.kernel)();
    if (!machine.current->copies.empty()) fault("a thread ended with copies in flight");
    yield(State::kDone);
  }
}

[[gnu::noinline]] void enter(Fiber& fiber) {
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.bytes().data(), 0, fiber.stack.bytes().size()};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(int thread) {
  machine.current = &machine.fibers[thread];
  position.thread = {static_cast<uint32_t>(thread), 0, 0};
  if (_setjmp(machine.scheduler) == 0) enter(*machine.current);
}

int64_t in_order(int64_t index, int64_t count) { return settings.reversed ? count - 1 - index : index; }

// The state of `count` threads from `first`, which must all have stopped at the same place.
State common_state(int first, int count) {
  const Fiber& leader = machine.fibers[first];
  for (int i = first; i < first + count; ++i) {
    const Fiber& other = machine.fibers[i];
    if (other.state != leader.state ||
        (other.state != State::kDone && other.site.line() != leader.site.line())) {
      machine.fault = "not all threads reached a barrier or shuffle";
    }
  }
  return leader.state;
}

// In the place of a shuffle's distance.
constexpr int kVote = -1;

void run_warp(int first) {
  for (;;) {
    for (int lane = 0; lane < kWarp && machine.fault == nullptr; ++lane) {
      resume(first + static_cast<int>(in_order(lane, kWarp)));
    }
    if (machine.fault != nullptr || common_state(first, kWarp) != State::kAtWarpBarrier) return;
    uint64_t votes = 0;
    for (int i = first; i < first + kWarp; ++i) votes |= machine.fibers[i].offered;
    for (int i = first; i < first + kWarp; ++i) {
      Fiber& fiber = machine.fibers[i];
      fiber.received = fiber.distance == kVote ? votes : machine.fibers[i ^ fiber.distance].offered;
    }
  }
}

void run_block(int threads) {
  std::ranges::fill(machine.block_shared, kPoison);
  const int warps = threads / kWarp;
  for (;;) {
    for (int warp = 0; warp < warps; ++warp) run_warp(static_cast<int>(in_order(warp, warps)) * kWarp);
    if (machine.fault != nullptr || common_state(0, threads) == State::kDone) return;
  }
}

uint64_t meet(State state, uint64_t offered, int distance, const std::source_location& site) {
  Fiber& fiber = *machine.current;
  fiber.site = site;
  fiber.offered = offered;
  fiber.distance = distance;
  yield(state);
  return fiber.received;
}

}  // namespace

const char* run(const std::function<void()>& kernel, dim3 grid, int threads, int shared_bytes) {
  if (grid.x == 0 || grid.x > cuda::kMostBlocksX || grid.y == 0 || grid.y > cuda::kMostBlocksY ||
      grid.z != 1 || threads <= 0 || threads > kMostThreads || threads % kWarp != 0 ||
      shared_bytes > cuda::kMostSharedBytes) {
    return "the launch's sizes are out of range";
  }
  while (std::ssize(machine.fibers) < threads) machine.fibers.emplace_back();
  machine.kernel = &kernel;
  machine.block_shared = machine.shared.bytes().last(shared_bytes);
  machine.fault = nullptr;
  position.block_size = dim3(threads);
  position.grid_size = grid;
  const int64_t blocks = int64_t{grid.x} * grid.y;
  for (int64_t i = 0; i < blocks && machine.fault == nullptr; ++i) {
    const int64_t block = in_order(i, blocks);
    position.block = {static_cast<uint32_t>(block % grid.x), static_cast<uint32_t>(block / grid.x), 0};
    run_block(threads);
  }
  if (machine.fault != nullptr) machine.fibers.clear();
  return machine.fault;
}

void fault(const char* what) {
  machine.fault = what;
  _longjmp(machine.scheduler, 1);
}

void* shared_memory() { return machine.block_shared.data(); }

void barrier(Scope scope, const std::source_location& site) {
  if (settings.barriers != nullptr || !settings.dropped_barrier.empty()) {
    const std::string name =
        std::filesystem::path(site.file_name()).filename().string() + ':' + std::to_string(site.line());
    if (settings.barriers != nullptr) settings.barriers->insert(name);
    if (name == settings.dropped_barrier) return;
  }
  meet(scope == Scope::kWarp ? State::kAtWarpBarrier : State::kAtBlockBarrier, 0, 0, site);
}

bool any_in_warp(bool vote, const std::source_location& site) {
  return meet(State::kAtWarpBarrier, vote ? 1 : 0, kVote, site) != 0;
}

uint64_t shuffle_xor(uint64_t value, int distance, const std::source_location& site) {
  if (distance < 0 || distance >= kWarp) fault("a shuffle reaches outside its warp");
  return meet(State::kAtWarpBarrier, value, distance, site);
}

void start_copy(void* to, const void* from, int bytes) {
  const auto offset = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(shared_memory());
  if (offset >= machine.block_shared.size()) fault("a copy's destination is not in shared memory");
  std::memset(to, kPoison, bytes);
  machine.current->copies.push_back({to, from, bytes});
}

void finish_copies() {
  for (const Copy& copy : machine.current->copies) std::memcpy(copy.to, copy.from, copy.bytes);
  machine.current->copies.clear();
}

}  // namespace gatequant::emulator
