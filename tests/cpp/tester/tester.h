// Holds any back end against the reference, byte for byte.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "plan/backend.h"
#include "tester/case.h"

namespace gatequant::test {

// Memory that the CPU cannot address. A Target without one runs on the tester's guarded buffers.
class DeviceMemory {
 public:
  // A copy of `bytes`, at the same offset from a 256-byte boundary, that lasts until release_all().
  virtual void* upload(std::span<const uint8_t> bytes) = 0;
  // Waits for the device.
  virtual void download(const void* from, std::span<uint8_t> bytes) = 0;
  virtual void release_all() = 0;

 protected:
  ~DeviceMemory() = default;
};

struct Target {
  std::string name;
  const Backend* backend;
  DeviceMemory* memory = nullptr;
};

// Each test program defines these two.
const std::vector<Target>& targets();
// How many random cases to draw for each call.
int default_random_cases();

// Outputs start out poisoned, and what lies between and beside their lines must stay so.
testing::AssertionResult matches_reference(const Case& c);

}  // namespace gatequant::test
