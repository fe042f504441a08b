// A call of any size whose every output byte can be checked quickly: its rows repeat.
#pragma once

#include <gtest/gtest.h>

#include <map>

#include "api/api_call.h"
#include "plan/layout.h"

namespace gatequant::test {

class PeriodicCall : public ApiCall {
 public:
  // Whole column blocks, but not whole tiles, so that tiles which trade places are noticed.
  static constexpr int64_t kPeriod = 160;

  // Any operator but dequantize. The inputs take address space, but memory for little more than a period.
  PeriodicCall(const ApiCall& settings, int64_t rows, int64_t cols, std::vector<int64_t> group_ends);
  ~PeriodicCall();
  PeriodicCall(const PeriodicCall&) = delete;
  PeriodicCall& operator=(const PeriodicCall&) = delete;

  void poison_outputs();
  // Each period of each group must be what the reference makes of those rows alone, and all else zero.
  // Clears the outputs as it goes.
  testing::AssertionResult check_and_clear();
  // Dequantizes one side, and holds that against the same rows in the same way.
  testing::AssertionResult check_dequantize(int32_t axes);

 private:
  struct Piece {
    GroupSpan span;
    int64_t row;
    const Sample* alone;
  };

  void* map(int64_t bytes);
  void map_periodic(gq_tensor& input);
  std::vector<Piece> pieces();

  int64_t cols_;
  std::vector<int64_t> ends_;
  std::vector<std::span<uint8_t>> mappings_;
  std::map<std::pair<int64_t, int64_t>, Sample> alone_;  // by first row within the period, and rows
};

}  // namespace gatequant::test
