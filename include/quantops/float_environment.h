// The host's floating-point modes, which belong to the caller and would change result bits.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "quantops knows the floating-point control register of x86-64 and aarch64 only"
#endif

namespace quantops {

// While one lives, its thread rounds to nearest, keeps subnormals and traps on nothing.
class IeeeDefaults {
 public:
  IeeeDefaults() : saved_(read()) {
    if (was_changed()) write(kDefaults);
  }
  ~IeeeDefaults() {
    if (was_changed()) write(saved_);
  }
  IeeeDefaults(const IeeeDefaults&) = delete;
  IeeeDefaults& operator=(const IeeeDefaults&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefaults = 0x1F80, kStatusFlags = 0x3F;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mxcsr) { _mm_setcsr(static_cast<unsigned>(mxcsr)); }
#else
  static constexpr uint64_t kDefaults = 0, kStatusFlags = 0;
  static uint64_t read() {
    uint64_t fpcr;
    asm volatile("mrs %0, fpcr" : "=r"(fpcr));
    return fpcr;
  }
  static void write(uint64_t fpcr) { asm volatile("msr fpcr, %0" ::"r"(fpcr) : "memory"); }
#endif

  bool was_changed() const { return (saved_ & ~kStatusFlags) != kDefaults; }

  uint64_t saved_;
};

}  // namespace quantops
