// Memory that faults one byte past its end, or one before its start.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>
#include <span>

#include "numerics/portable.h"

namespace gatequant::test {

enum class Guard : uint8_t { kAfter, kBefore };

class GuardedBuffer {
 public:
  GuardedBuffer(int64_t bytes, Guard guard) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = round_up(bytes, page);
    mapped_bytes_ = static_cast<size_t>(usable + 2 * page);
    mapping_ = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    uint8_t* first = static_cast<uint8_t*>(mapping_) + page;
    // qemu-user refuses an empty range.
    if (usable > 0 && mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
    bytes_ = {guard == Guard::kBefore ? first : first + usable - bytes, static_cast<size_t>(bytes)};
    pages_ = {first, static_cast<size_t>(usable)};
  }
  ~GuardedBuffer() { munmap(mapping_, mapped_bytes_); }
  GuardedBuffer(const GuardedBuffer&) = delete;
  GuardedBuffer& operator=(const GuardedBuffer&) = delete;

  std::span<uint8_t> bytes() const { return bytes_; }
  // The bytes, and the slack on their unguarded side.
  std::span<uint8_t> pages() const { return pages_; }

 private:
  void* mapping_;
  size_t mapped_bytes_;
  std::span<uint8_t> bytes_;
  std::span<uint8_t> pages_;
};

}  // namespace gatequant::test
