// A program that links heap_meter.cc has an operator new that counts, and fails on request.
#pragma once

#include <atomic>
#include <cstdint>

namespace gatequant::test {

struct HeapMeter {
  std::atomic<int64_t> bytes = 0;  // ever asked for, by any thread
  std::atomic<int64_t> requests = 0;
  // The requests with numbers in this range fail.
  std::atomic<int64_t> fail_from = INT64_MAX;
  std::atomic<int64_t> fail_until = INT64_MAX;
};

extern HeapMeter heap_meter;

}  // namespace gatequant::test
