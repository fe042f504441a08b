// The workers for schemes whose rows are independent: each row goes from the input to its codes by itself.
#pragma once

#include "cpu/source_rows.h"
#include "cpu/tiles.h"

namespace gatequant::cpu {

class GivenScaleWorker {
 public:
  struct Scratch {
    OperandReader reader;
    alignas(kCacheLine) uint8_t short_run[kMinRun];
  };

  static Tiling tiling(const Plan& plan, const Workers& workers);
  GivenScaleWorker(const Kernels& kernels, const Plan& plan, bool stream, Scratch& scratch);
  void run(const Tiles& tiles, int64_t index);
  void finish() {}

 private:
  const Kernels& kernels_;
  const Plan& plan_;
  Scratch& scratch_;
  GivenScaleLoop loop_;
  bool stream_;
};

// For float32 scales.
class RowWorker {
 public:
  // A longer row is made twice, once to find its scale, so that scratch memory stays fixed.
  static constexpr int64_t kMaxKeptValues = 32 * int64_t{1024};

  struct Scratch {
    SourceRows::Scratch source;
    alignas(kCacheLine) uint8_t before_factors[kMaxRun * sizeof(float)];
    alignas(kCacheLine) uint8_t kept[kMaxKeptValues * sizeof(float)];
  };

  static Tiling tiling(const Plan& plan, const Workers& workers);
  RowWorker(const Kernels& kernels, const Plan& plan, bool stream, Scratch& scratch);
  void run(const Tiles& tiles, int64_t index);
  void finish() {}

 private:
  void quantize_blocks(int64_t row, int64_t begin, int64_t end);
  void quantize_row(int64_t row);
  const uint8_t* values(Position first, int64_t count, int64_t kept_at, bool already_made);
  void encode(Position first, int64_t count, const uint8_t* values, const float* scales) const;

  const Kernels& kernels_;
  const Plan& plan_;
  Scratch& scratch_;
  SourceRows source_;
  Dtype dtype_;  // of the values, after the column factors
  ScaledLoop loop_;
  bool stream_;
};

}  // namespace gatequant::cpu
