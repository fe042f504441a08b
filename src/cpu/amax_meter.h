// The pass that finds the largest finite magnitudes for two-level scales. It raises each side's amaxes.
#pragma once

#include <atomic>

#include "cpu/band_buffer.h"

namespace gatequant::cpu {

class AmaxMeter : public BandBuffer {
 public:
  AmaxMeter(const Kernels& kernels, const Plan& plan, bool /*stream*/, Scratch& scratch)
      : BandBuffer(kernels, plan, plan.col.hadamard, scratch) {}

  void close(Strip strip) {
    const Values values = values_of(strip);
    if (plan_.amax_scope == AmaxScope::kRow) {
      for (int64_t row = 0; row < strip.rows; ++row) {
        const Values line{values.dtype, {values.lines.line(row), 0}, 1, width_};
        raise(plan_.row, strip.row + row,
              kernels_.measure_all(line, true, {{ahead_.rows.line(row), 0}, ahead_.bytes}));
      }
      return;
    }
    plain_ = std::max(plain_, kernels_.measure_all(values, true, ahead_));
    const Strip band = band_ended_by(strip);
    if (plan_.col.hadamard && band.rows > 0)
      transformed_ = std::max(transformed_, kernels_.measure_all(transform(band), true, {}));
    if (strip.row + strip.rows < tile_.rows) return;
    raise(plan_.row, 0, plain_);
    raise(plan_.col, 0, plan_.col.hadamard ? transformed_ : plain_);
    plain_ = transformed_ = 0;
  }

  void finish() {}

 private:
  void raise(const Side& side, int64_t row, uint32_t bits) const {
    if (!side.wanted) return;
    const std::atomic_ref<float> amax(side.amax[amax_index(plan_, *tile_.span, tile_.row + row)]);
    float seen = amax.load(std::memory_order_relaxed);
    while (seen < bit_cast<float>(bits) &&
           !amax.compare_exchange_weak(seen, bit_cast<float>(bits), std::memory_order_relaxed)) {
    }
  }

  // Of the tile so far.
  uint32_t plain_ = 0;
  uint32_t transformed_ = 0;
};

}  // namespace gatequant::cpu
