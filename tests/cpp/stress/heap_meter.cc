#include "stress/heap_meter.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace gatequant::test {

constinit HeapMeter heap_meter;

namespace {

void* try_allocate(size_t bytes, std::align_val_t alignment = {}) {
  const int64_t request = heap_meter.requests++;
  if (request >= heap_meter.fail_from && request < heap_meter.fail_until) return nullptr;
  heap_meter.bytes += static_cast<int64_t>(bytes);
  void* memory = nullptr;
  const size_t boundary = std::max(static_cast<size_t>(alignment), alignof(std::max_align_t));
  return posix_memalign(&memory, boundary, std::max<size_t>(bytes, 1)) == 0 ? memory : nullptr;
}

void* or_throw(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

}  // namespace
}  // namespace gatequant::test

using gatequant::test::or_throw;
using gatequant::test::try_allocate;
using std::align_val_t;

void* operator new(size_t bytes) { return or_throw(try_allocate(bytes)); }
void* operator new(size_t bytes, align_val_t to) { return or_throw(try_allocate(bytes, to)); }
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return try_allocate(bytes); }
void* operator new(size_t bytes, align_val_t to, const std::nothrow_t&) noexcept {
  return try_allocate(bytes, to);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, align_val_t) noexcept { std::free(memory); }
