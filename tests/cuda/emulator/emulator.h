// Runs a CUDA kernel's source on the CPU: one block at a time, with a fiber for each thread.
//
// A thread runs until it must wait, and a warp runs as far as it can before the next one starts. With the
// threads taken in both orders, a missing barrier lets a read overtake its write in one of them.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>
#include <set>
#include <source_location>
#include <string>

namespace gatequant::emulator {

struct Settings {
  bool reversed = false;  // the order of blocks, warps and lanes
  bool converts_to_fp8 = true;
  // If not null, gets the name of each barrier that is reached.
  std::set<std::string>* barriers = nullptr;
  // The name of a barrier to run without.
  std::string dropped_barrier;
};

struct Position {
  uint3 thread;
  uint3 block;
  dim3 block_size;
  dim3 grid_size;
};

// Of the current launch, or the latest one.
inline Settings settings;
inline Position position;

// Null, or what the kernel did that a GPU would not allow.
const char* run(const std::function<void()>& kernel, dim3 grid, int threads, int shared_bytes);

// ---- For kernels ----

enum class Scope : uint8_t { kWarp, kBlock };

[[noreturn]] void fault(const char* what);
// Poisoned when a block starts, and with a guard page after it.
void* shared_memory();
void barrier(Scope scope, const std::source_location& site);
bool any_in_warp(bool vote, const std::source_location& site);
uint64_t shuffle_xor(uint64_t value, int distance, const std::source_location& site);
// The destination holds poison until finish_copies().
void start_copy(void* to, const void* from, int bytes);
void finish_copies();

}  // namespace gatequant::emulator
