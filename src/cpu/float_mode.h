// Results must not depend on the caller's rounding or flush-to-zero mode.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace gatequant::cpu {

// Puts this thread in IEEE 754's default mode, with no traps, for as long as it lives.
class IeeeFloatMode {
 public:
  IeeeFloatMode() : saved_(read()) {
    if (differs()) write(kDefault);
  }
  ~IeeeFloatMode() {
    if (differs()) write(saved_);
  }
  IeeeFloatMode(const IeeeFloatMode&) = delete;
  IeeeFloatMode& operator=(const IeeeFloatMode&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kDefault = 0x1F80;
  static constexpr uint64_t kStatusFlags = 0x3F;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0;
  static constexpr uint64_t kStatusFlags = 0;
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "gatequant supports x86-64 and aarch64"
#endif

  bool differs() const { return (saved_ & ~kStatusFlags) != kDefault; }

  uint64_t saved_;
};

}  // namespace gatequant::cpu
