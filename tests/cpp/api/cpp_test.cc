// The C++ header gives the C interface's bytes, with every option passed on.
#include <gtest/gtest.h>

#include <algorithm>

#include "api/api_call.h"
#include "gatequant/gatequant.hpp"

namespace gatequant::test {
namespace {

bool same(const Tensor& got, const gq_tensor& want) {
  return static_cast<bool>(got) == (want.rank != 0) && std::ranges::equal(got.span(), bytes_of(want)) &&
         std::ranges::equal(got.shape(), std::span(want.shape, want.rank));
}

bool same(const MxPair& got, const gq_mx_outputs& want) {
  return same(got.row.data, want.row_data) && same(got.row.scales, want.row_scales) &&
         same(got.col.data, want.col_data) && same(got.col.scales, want.col_scales) &&
         same(got.padded_ends, want.padded_ends) && same(got.row_weight_grad, want.row_weight_grad);
}

// A finished C call in which no option has its default.
struct Unusual : Sample {
  static ApiCall settings(Op which) {
    ApiCall c{which};
    c.gate_gelu = {c.gate_gelu.stamp, 1, 0.25F, GQ_GELU, nullptr};
    c.dual_axis = {c.dual_axis.stamp, false, GQ_ROUND_FLOOR, 0, GQ_E1M2, 0, nullptr};
    c.glu = {c.glu.stamp, GQ_SILU, GQ_GATE_INTERLEAVED, 1.702F, 3, 1, nullptr, nullptr};
    c.glu_quant = {c.glu_quant.stamp, GQ_E4M3, 128, nullptr};
    c.mx.fmt = GQ_E2M1;
    c.mx.axes = GQ_AXES_COL;
    c.mx.scale_rule = GQ_SCALE_EVEN;
    c.mx.rounding = GQ_ROUND_AWAY;
    c.mx.layout = GQ_LAYOUT_GEMM;
    return c;
  }

  explicit Unusual(Op which) : Sample(settings(which), 70, 160) { result(); }

  GluOptions cpp_glu() const {
    return {Activation::kSilu, Gate::kInterleaved, 1.702F, 3, 1, Tensor(row_weight)};
  }
  MxOptions cpp_mx() const {
    return {Dtype::kE2M1, Axes::kCol, ScaleRule::kEven, Rounding::kAway, Layout::kGemm, Tensor(ends)};
  }
};

template <class Body>
std::string message_of(Body body) {
  try {
    body();
  } catch (const Error& error) {
    return std::to_string(error.status()) + ": " + error.what();
  }
  return "no error";
}

TEST(Cpp, GateGeluQuant) {
  const Unusual c(Op::kGateGelu);
  EXPECT_TRUE(same(gate_gelu_quant(Tensor(c.x), Tensor(c.factors), {true, 0.25F, Activation::kGelu}),
                   c.out.row_data));
}

TEST(Cpp, DualAxis) {
  const Unusual c(Op::kDualAxis);
  const auto [y1, scale1, y2, scale2] =
      swiglu_mx_quant_with_dual_axis(Tensor(c.x), {Tensor(c.ends), false, Rounding::kFloor, 0, Dtype::kE1M2});
  EXPECT_TRUE(same(MxPair{{y1, scale1}, {y2, scale2}, {}, {}}, c.out));
}

TEST(Cpp, MxCalls) {
  const Unusual plain(Op::kMx);
  EXPECT_TRUE(same(mx_quant(Tensor(plain.x), plain.cpp_mx()), plain.out));
  const Unusual forward(Op::kGluMx);
  EXPECT_TRUE(same(glu_mx_quant(Tensor(forward.x), forward.cpp_glu(), forward.cpp_mx()), forward.out));
  const Unusual c(Op::kGluBackward);
  EXPECT_TRUE(same(glu_backward_mx_quant(Tensor(c.grad), Tensor(c.x), c.cpp_glu(), c.cpp_mx()), c.out));
}

TEST(Cpp, GluQuant) {
  const Unusual c(Op::kGluQuant);
  const Quantized y = glu_quant(Tensor(c.x), c.cpp_glu(), {Dtype::kE4M3, 128, Tensor(c.factors)});
  EXPECT_TRUE(same(y.data, c.out.row_data) && same(y.scales, c.out.row_scales));
}

TEST(Cpp, Quant) {
  const Unusual c(Op::kQuant);
  const Quantized y = quant(Tensor(c.x), {Dtype::kE4M3, 128, Tensor(c.factors)});
  EXPECT_TRUE(same(y.data, c.out.row_data) && same(y.scales, c.out.row_scales));
}

TEST(Cpp, Pairs) {
  Sample c(Op::kGluMx);
  c.row_weight = c.ends = {};
  ASSERT_EQ(c.query(), GQ_OK);
  const Tensor x(c.x);
  const Tensor scale = Tensor::vector(c.x.data, Dtype::kFloat32, 96);
  split_into_pair(c);
  const Tensor gate(c.x);
  const Tensor up(c.up);
  const auto equal = [](const Tensor& a, const Tensor& b) { return std::ranges::equal(a.span(), b.span()); };
  EXPECT_TRUE(equal(glu_mx_quant(gate, {.up = up}).col.data, glu_mx_quant(x).col.data));
  EXPECT_TRUE(equal(gate_gelu_quant(gate, scale, {.up = up}), gate_gelu_quant(x, scale)));
  EXPECT_TRUE(
      equal(swiglu_mx_quant_with_dual_axis(gate, {.up = up}).y2, swiglu_mx_quant_with_dual_axis(x).y2));
  EXPECT_TRUE(message_of([&] {
                return gate_gelu_quant(x, scale, {.clamp_value = 4});
              }).starts_with("1: clamp_value is 4"));
}

TEST(Cpp, Dequantize) {
  const Unusual c(Op::kDequantize);
  std::vector<uint16_t> values(70 * 160);
  const Tensor out = Tensor::matrix(values.data(), Dtype::kBfloat16, 70, 160);
  mx_dequantize_into(out, {Tensor(c.out.row_data), Tensor(c.out.row_scales)}, Axes::kCol, c.cpp_mx());
  EXPECT_TRUE(same(out, c.x));
}

TEST(Cpp, DefaultsAndContext) {
  Sample c(Op::kGluMx, 330, 1100);
  c.result();
  std::weak_ptr<void> memory;
  int schedules = 0;
  const Context context{.max_workers = 3,
                        .parallel_for =
                            [&](int32_t count, const std::function<void(int32_t)>& task) {
                              ++schedules;
                              while (count > 0) task(--count);
                            },
                        .allocate =
                            [&](size_t bytes, gq_device) {
                              std::shared_ptr<void> owner(std::malloc(bytes), std::free);
                              memory = owner;
                              return owner;
                            }};
  MxPair pair = glu_mx_quant(Tensor(c.x), {.row_weight = Tensor(c.row_weight)},
                             {.group_ends = Tensor(c.ends)}, context);
  EXPECT_TRUE(same(pair, c.out));
  EXPECT_EQ(schedules > 0, std::string_view(cpu_isa()) != "reference");
  EXPECT_FALSE(memory.expired());
  pair = {};
  EXPECT_TRUE(memory.expired());
}

template <class Range>
constexpr bool kViewable = requires(Range&& range) { Tensor::vector(std::forward<Range>(range)); };

TEST(Cpp, Views) {
  static_assert(kViewable<std::vector<float>&> && kViewable<std::span<float>>);
  static_assert(!kViewable<std::vector<float>>, "a view of a temporary would dangle");
  std::vector<float> values(12);
  const Tensor x = Tensor::matrix(values, 2, 4).with_row_stride(8).on_cuda(1);
  EXPECT_EQ(x.dtype(), Dtype::kFloat32);
  EXPECT_EQ(x.strides()[0], 8);
  EXPECT_EQ(x.device().index, 1);
  EXPECT_EQ(x.span<float>().size(), values.size());
  EXPECT_EQ(mx_quant(Tensor::matrix(values, 0, 4)).row.data.shape()[1], 4);
}

TEST(Cpp, Errors) {
  std::vector<float> values(12);
  const Tensor x = Tensor::matrix(values, 3, 4);
  EXPECT_EQ(message_of([&] { Tensor::matrix(values, 4, 4); }),
            "1: values has fewer than rows * cols elements");
  EXPECT_EQ(message_of([&] { return mx_quant({}); }), "1: v is null, but is required");
  EXPECT_EQ(message_of([&] { return swiglu_mx_quant_with_dual_axis(x); }),
            "2: x has dtype float32, but must be float16 or bfloat16");
  EXPECT_EQ(message_of([&] { return mx_quant(x.on_cuda()); }),
            "1: context.allocate is empty, but outputs on a CUDA device need it");
}

}  // namespace
}  // namespace gatequant::test
