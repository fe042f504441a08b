// The formats and recipes beyond plain MX, through the C and C++ interfaces.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "api/api_call.h"
#include "gatequant/gatequant.hpp"

namespace gatequant::test {
namespace {

constexpr int64_t kRows = 70;
constexpr int64_t kCols = 96;
constexpr std::array kFormats = {Dtype::kE4M3, Dtype::kE2M3,  Dtype::kE3M2,
                                 Dtype::kE2M1, Dtype::kNvfp4, Dtype::kFp8Block};

class Schemes : public testing::Test {
 protected:
  Schemes() {
    fill_randomly({reinterpret_cast<uint8_t*>(values_.data()), values_.size() * sizeof(float)}, GQ_FLOAT32,
                  1);
  }

  static std::vector<float> dequantize(const Quantized& side, Axes axis, const MxOptions& mx) {
    std::vector<float> out(kRows * kCols);
    mx_dequantize_into(Tensor::matrix(out, kRows, kCols), side, axis, mx);
    return out;
  }

  // The message, which must start with the argument's name.
  std::string refusal(const MxOptions& mx, bool fake = false) const {
    try {
      fake ? static_cast<void>(fake_quant(v_, mx.axes, mx)) : static_cast<void>(mx_quant(v_, mx));
    } catch (const Error& error) {
      return std::string_view(error.what()).starts_with(error.argument()) ? error.what() : "no name";
    }
    return "no error";
  }

  std::vector<float> values_ = std::vector<float>(kRows * kCols);
  Tensor v_ = Tensor::matrix(values_, kRows, kCols);
  std::array<int64_t, 1> seed_{7};
  std::array<int64_t, 3> ends_{21, 21, kRows};
};

TEST_F(Schemes, FakeQuantIsQuantizeThenDequantize) {
  for (const Dtype fmt : kFormats) {
    for (const bool square : {false, true}) {
      const MxOptions mx{.fmt = fmt,
                         .rounding = Rounding::kStochastic,
                         .group_ends = Tensor::vector(ends_),
                         .square = square,
                         .seed = Tensor::vector(seed_)};
      const MxPair pair = mx_quant(v_, mx);
      const std::vector<float> by_row = dequantize(pair.row, Axes::kRow, mx);
      const std::vector<float> by_col = dequantize(pair.col, Axes::kCol, mx);
      EXPECT_TRUE(std::ranges::equal(fake_quant(v_, Axes::kRow, mx).data.span<float>(), by_row));
      EXPECT_TRUE(std::ranges::equal(fake_quant(v_, Axes::kCol, mx).data.span<float>(), by_col));
      EXPECT_EQ(by_row == by_col, square);
    }
  }
}

TEST_F(Schemes, APartHasTheRandomBitsOfItsPlace) {
  MxOptions mx{.rounding = Rounding::kStochastic, .seed = Tensor::vector(seed_)};
  const Quantized whole = fake_quant(v_, Axes::kRow, mx);
  mx.first_row = 5;
  mx.first_col = 32;
  const Quantized part =
      fake_quant(Tensor::matrix(&values_[5 * kCols + 32], Dtype::kFloat32, 1, 64), Axes::kRow, mx);
  EXPECT_TRUE(
      std::ranges::equal(part.data.span<float>(), whole.data.span<float>().subspan(5 * kCols + 32, 64)));
}

TEST_F(Schemes, FiniteValuesStayFinite) {
  std::ranges::fill(values_, -FLT_MAX);
  for (const Dtype fmt : kFormats) {
    const MxOptions mx{.fmt = fmt};
    const Quantized side = mx_quant(v_, mx).row;
    EXPECT_TRUE(std::ranges::all_of(dequantize(side, Axes::kRow, mx),
                                    [](float v) { return std::isfinite(v) && v < -3e38F; }));
    std::vector<uint16_t> halves(kRows * kCols);
    mx_dequantize_into(Tensor::matrix(halves.data(), Dtype::kFloat16, kRows, kCols), side, Axes::kRow, mx);
    EXPECT_EQ(std::ranges::count(halves, 0xFBFF), std::ssize(halves));
  }
}

TEST_F(Schemes, HugeValuesSaturateBeforeTheHadamardTransform) {
  for (float& value : values_) value = std::copysign(FLT_MAX, value);
  for (const Dtype fmt : {Dtype::kE4M3, Dtype::kNvfp4, Dtype::kFp8Block}) {
    const MxOptions mx{.fmt = fmt, .layout = Layout::kGemm, .hadamard = true};
    const std::vector<float> restored = dequantize(mx_quant(v_, mx).col, Axes::kCol, mx);
    for (size_t i = 0; i < restored.size(); ++i) ASSERT_NEAR(restored[i] / values_[i], 0.25F, 0.2F) << i;
  }
}

TEST_F(Schemes, Nvfp4HasAnAmaxForEachGroup) {
  values_[0] = -100;
  values_[1] = INFINITY;
  values_[21 * kCols] = 50;
  const MxPair pair = mx_quant(
      v_, {.fmt = Dtype::kNvfp4, .group_ends = Tensor::vector(ends_), .amax_scope = AmaxScope::kGroup});
  EXPECT_TRUE(std::ranges::equal(pair.col.amax.span<float>(), std::array{100.0F, 0.0F, 50.0F}));
  EXPECT_TRUE(std::ranges::equal(pair.row.global_scale.span<float>(),
                                 std::array{1 / (2688 / 100.0F), 1.0F, 1 / (2688 / 50.0F)}));
}

TEST_F(Schemes, Refusals) {
  const Tensor seed = Tensor::vector(seed_);
  const Tensor one = Tensor::vector(values_.data(), Dtype::kFloat32, 1);
  const auto expect = [&](const char* start, const MxOptions& mx, bool fake = false) {
    const std::string message = refusal(mx, fake);
    EXPECT_TRUE(message.starts_with(start)) << message << ", not " << start;
  };
  constexpr Dtype kNvfp4 = Dtype::kNvfp4;
  constexpr Layout kGemm = Layout::kGemm;
  expect("layout is gemm, but e2m3 takes only plain", {.fmt = Dtype::kE2M3, .layout = kGemm});
  expect("layout is paired, but nvfp4", {.fmt = kNvfp4, .layout = Layout::kPaired});
  expect("scale_rule is rceil, but nvfp4 takes only search",
         {.fmt = kNvfp4, .scale_rule = ScaleRule::kRceil});
  expect("scale_rule is search, but fp8_block", {.fmt = Dtype::kFp8Block, .scale_rule = ScaleRule::kSearch});
  expect("scale_rule is search",
         {.scale_rule = ScaleRule::kSearch, .rounding = Rounding::kStochastic, .seed = seed});
  expect("seed is missing", {.rounding = Rounding::kStochastic});
  expect("seed is given", {.seed = seed});
  expect("seed has dtype float32", {.rounding = Rounding::kStochastic, .seed = one});
  expect("first_col is -1", {.first_col = -1});
  expect("hadamard is set, but needs the gemm", {.hadamard = true});
  expect("hadamard is set, but a square", {.layout = kGemm, .square = true, .hadamard = true});
  expect("hadamard is set, but transforms", {.axes = Axes::kRow, .layout = kGemm, .hadamard = true});
  expect("hadamard is set, but a given amax",
         {.fmt = kNvfp4, .layout = kGemm, .hadamard = true, .amax = one});
  expect("hadamard is set, but fake_quant", {.axes = Axes::kCol, .hadamard = true}, true);
  expect("axes is 0", {}, true);
  expect("amax is given, but e4m3", {.amax = one});
  expect("amax is by row", {.fmt = kNvfp4, .amax_scope = AmaxScope::kRow});
  expect("amax has shape [2], but must have shape [3]",
         {.fmt = kNvfp4,
          .group_ends = Tensor::vector(ends_),
          .amax = Tensor::vector(values_.data(), Dtype::kFloat32, 2)});
  v_ = Tensor::matrix(values_, 2, 6);
  expect("v gives 6 columns to quantize, but e3m2 packs four", {.fmt = Dtype::kE3M2});
  expect("no error", {.fmt = Dtype::kE3M2, .axes = Axes::kRow}, true);
}

}  // namespace
}  // namespace gatequant::test
