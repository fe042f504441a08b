// Every refusal has the right status, names the argument, and writes nothing.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>

#include "api/api_call.h"

namespace gatequant::test {
namespace {

using Fault = std::function<void(ApiCall&)>;

testing::AssertionResult says(gq_status got, gq_status want, const std::string& words) {
  if (got == want && std::string(gq_last_error()).find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << got << " and \"" << (got != GQ_OK ? gq_last_error() : "")
                                     << "\", not " << want << " and \"" << words << '"';
}

// The gemm layout, so that the padded ends are among the outputs.
ApiCall settings(Op op) {
  ApiCall call{op};
  call.mx.layout = GQ_LAYOUT_GEMM;
  return call;
}

void expect_refusal(Op op, const std::string& words, const Fault& fault, gq_status status = GQ_BAD_VALUE) {
  Sample call(settings(op), 70, 96);
  fault(call);
  const Snapshot before = call.memory();
  EXPECT_TRUE(says(call.run(), status, words)) << op;
  EXPECT_TRUE(call.memory() == before) << op << " wrote before it said: " << words;
}

// A fault in the inputs or options, which the shape query must see too.
void expect_early_refusal(std::initializer_list<Op> ops, const std::string& words, const Fault& fault,
                          gq_status status = GQ_BAD_VALUE) {
  for (const Op op : ops) {
    expect_refusal(op, words, fault, status);
    if (op == Op::kDequantize) continue;
    Sample call(op);
    fault(call);
    EXPECT_TRUE(says(call.query(), status, words)) << op;
  }
}

// In the order of ApiCall::tensors().
std::array<std::string, ApiCall::kTensors> tensor_names(Op op) {
  switch (op) {
    case Op::kGateGelu: return {"x", "", "scale", "", "", "out"};
    case Op::kDualAxis: return {"x", "", "", "", "group_index", "y1", "mx_scale1", "y2", "mx_scale2"};
    case Op::kGluQuant: return {"x", "", "smooth", "row_weight", "", "data", "scales"};
    case Op::kFakeQuant: return {"v", "", "", "", "group_ends", "out"};
    case Op::kQuant: return {"v", "", "smooth", "", "", "data", "scales"};
    case Op::kDequantize: return {"out", "", "", "", "group_ends", "data", "scales"};
    default:
      return {op == Op::kMx ? "v" : "x",
              "grad",
              "",
              "row_weight",
              "group_ends",
              "row_data",
              "row_scales",
              "col_data",
              "col_scales",
              "padded_ends",
              "row_weight_grad"};
  }
}

class EachTensor : public testing::TestWithParam<Op> {
 protected:
  // Spoils each tensor that `applies` accepts, in turn. The message must hold its name and then `words`.
  void expect_refusals(const std::string& words, const std::function<void(gq_tensor&)>& spoil,
                       const std::function<bool(const gq_tensor&)>& applies = nullptr,
                       gq_status status = GQ_BAD_VALUE) {
    for (size_t i = 0; i < names_.size(); ++i) {
      const gq_tensor& tensor = *valid_.tensors()[i];
      if (tensor.rank == 0 || (applies && !applies(tensor))) continue;
      expect_refusal(GetParam(), names_[i] + words, [&](ApiCall& c) { spoil(*c.tensors()[i]); }, status);
    }
  }

  Sample valid_{settings(GetParam()), 70, 96};
  std::array<std::string, ApiCall::kTensors> names_ = tensor_names(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Refusal, EachTensor, testing::ValuesIn(kOps), testing::PrintToStringParamName());

TEST_P(EachTensor, UnspoiledCallRuns) { EXPECT_EQ(valid_.run(), GQ_OK) << gq_last_error(); }

TEST_P(EachTensor, WrongRank) {
  for (const int32_t rank : {-1, 4, INT32_MAX}) {
    expect_refusals(" has " + std::to_string(rank) + " dimensions", [=](gq_tensor& t) { t.rank = rank; });
  }
}

TEST_P(EachTensor, WrongDtype) {
  expect_refusals(" has dtype 99", [](gq_tensor& t) { t.dtype = 99; }, nullptr, GQ_BAD_DTYPE);
  expect_refusals(
      " has dtype int8", [](gq_tensor& t) { t.dtype = GQ_INT8; },
      [](const gq_tensor& t) { return t.dtype != GQ_INT8; }, GQ_BAD_DTYPE);
}

TEST_P(EachTensor, WrongShape) {
  const auto follows_x = [&](const gq_tensor& t) { return &t != &valid_.x && &t != &valid_.ends; };
  expect_refusals(" has shape", [](gq_tensor& t) { --t.shape[0]; }, follows_x);
  expect_refusals(" has shape", [](gq_tensor& t) { ++t.shape[t.rank - 1]; }, follows_x);
}

TEST_P(EachTensor, NegativeOrOverflowingSizesAndStrides) {
  for (const int64_t bad : {int64_t{-1}, INT64_MIN, INT64_MAX, int64_t{1} << 51}) {
    expect_refusals(" has shape", [=](gq_tensor& t) { t.shape[0] = bad; });
    expect_refusals(" has shape", [=](gq_tensor& t) { t.strides[0] = bad; });
  }
}

TEST_P(EachTensor, SpacedElements) {
  expect_refusals(" has strides", [](gq_tensor& t) {
    for (int64_t& stride : t.strides) stride *= 2;
  });
}

TEST_P(EachTensor, OutputLinesThatOverlap) {
  expect_refusals(
      " has strides", [](gq_tensor& t) { --*std::max_element(t.strides, t.strides + t.rank); },
      [&](const gq_tensor& t) { return valid_.writes(&t); });
}

TEST_P(EachTensor, SpacedScales) {
  expect_refusals(
      " has strides", [](gq_tensor& t) { ++t.strides[0]; },
      [&](const gq_tensor& t) { return &t == &valid_.out.row_scales || &t == &valid_.out.col_scales; });
}

TEST_P(EachTensor, NullData) {
  expect_refusals(" has shape", [](gq_tensor& t) { t.data = nullptr; });
  EXPECT_TRUE(std::string(gq_last_error()).ends_with("its data is null"));
}

TEST_P(EachTensor, MisalignedData) {
  expect_refusals(
      " starts at", [](gq_tensor& t) { t.data = static_cast<char*>(t.data) + 1; },
      [](const gq_tensor& t) { return t.dtype <= GQ_INT64 && t.dtype != GQ_INT8; });
}

TEST_P(EachTensor, UnknownDevice) {
  expect_refusals(" has device type 7", [](gq_tensor& t) { t.device.type = 7; });
  expect_refusals(" has device type 1 and index -1", [](gq_tensor& t) { t.device = {GQ_CUDA, -1}; });
}

TEST_P(EachTensor, MixedDevices) {
  expect_refusals(" is on cuda:2", [](gq_tensor& t) { t.device = {GQ_CUDA, 2}; });
}

TEST_P(EachTensor, CudaTensorsInABuildWithoutCuda) {
  if (gq_built_with_cuda()) GTEST_SKIP();
  const Fault on_cuda = [](ApiCall& c) {
    for (gq_tensor* tensor : c.tensors()) tensor->device = {GQ_CUDA, 0};
  };
  expect_refusal(GetParam(), "has no CUDA", on_cuda, GQ_DEVICE_ERROR);
}

TEST_P(EachTensor, OutputThatOverlapsAnyOtherTensor) {
  const auto valid = valid_.tensors();
  for (size_t i = 0; i < valid.size(); ++i) {
    for (size_t j = 0; j < valid.size(); ++j) {
      if (i == j || valid[i]->rank == 0 || valid[j]->rank == 0 || !valid_.writes(valid[i])) continue;
      // Moves tensor i to start in the last aligned word of tensor j, and lets no third tensor be near.
      std::vector<uint8_t> arena(bytes_of(*valid[i]).size() + bytes_of(*valid[j]).size());
      ApiCall call = valid_;
      call.tensors()[j]->data = arena.data();
      call.tensors()[i]->data = &arena[(bytes_of(*valid[j]).size() - 1) / 8 * 8];
      const gq_status status = call.run();
      EXPECT_TRUE(says(status, GQ_BAD_VALUE, names_[i] + " overlaps " + names_[j]) ||
                  says(status, GQ_BAD_VALUE, names_[j] + " overlaps " + names_[i]))
          << names_[i] << " and " << names_[j] << ": " << gq_last_error();
      EXPECT_EQ(std::ranges::count(arena, 0), std::ssize(arena));
    }
  }
}

TEST_P(EachTensor, NegativeWorkerLimit) {
  const gq_context context{-1, nullptr, nullptr, nullptr};
  const Snapshot before = valid_.memory();
  EXPECT_TRUE(says(valid_.run(&context), GQ_BAD_VALUE, "max_workers is -1"));
  EXPECT_TRUE(valid_.memory() == before);
}

using enum Op;

TEST(Refusal, MissingTensors) {
  const Fault no_x = [](ApiCall& c) { c.x = {}; };
  expect_early_refusal({kGateGelu, kDualAxis, kGluMx, kGluBackward, kGluQuant}, "x is null", no_x);
  expect_early_refusal({kMx}, "v is null", no_x);
  expect_early_refusal({kDequantize}, "out is null", no_x);
  expect_early_refusal({kGluBackward}, "grad is null", [](ApiCall& c) { c.grad = {}; });
  expect_early_refusal({kGateGelu}, "scale is null", [](ApiCall& c) { c.factors = {}; });
  expect_refusal(kGateGelu, "out is null", [](ApiCall& c) { c.out.row_data = {}; });
  for (const Op op : {kGluQuant, kDequantize}) {
    expect_refusal(op, "data is null", [](ApiCall& c) { c.out.row_data = {}; });
    expect_refusal(op, "scales is null", [](ApiCall& c) { c.out.row_scales = {}; });
  }
  expect_refusal(kDualAxis, "y2 has 0 dimensions", [](ApiCall& c) { c.out.col_data = {}; });
}

TEST(Refusal, NullOutputStructs) {
  const Sample c(kGateGelu);
  gq_tensor described;
  EXPECT_TRUE(says(gq_gate_gelu_quant_outputs(&c.x, &c.factors, nullptr, nullptr), GQ_BAD_VALUE, "out is"));
  EXPECT_TRUE(says(gq_mx_quant_outputs(&c.x, nullptr, nullptr), GQ_BAD_VALUE, "out is null"));
  EXPECT_TRUE(says(gq_mx_quant(&c.x, nullptr, nullptr, nullptr), GQ_BAD_VALUE, "out is null"));
  EXPECT_TRUE(
      says(gq_glu_quant_outputs(&c.x, nullptr, nullptr, &described, nullptr), GQ_BAD_VALUE, "scales"));
}

TEST(Refusal, OddWidths) {
  expect_early_refusal({kGateGelu, kDualAxis, kGluMx, kGluBackward, kGluQuant},
                       "x has shape [70, 191], but its last dimension must be even",
                       [](ApiCall& c) { --c.x.shape[1]; });
  expect_early_refusal({kDualAxis, kGluMx}, "x gives 95 columns", [](ApiCall& c) {
    c.x.shape[1] -= 2;
    c.dual_axis.dst_type = c.mx.fmt = GQ_E2M1;
  });
}

TEST(Refusal, GradOfAnotherDtype) {
  expect_early_refusal(
      {kGluBackward}, "grad has dtype float16", [](ApiCall& c) { c.grad.dtype = GQ_FLOAT16; }, GQ_BAD_DTYPE);
}

TEST(Refusal, GateGeluOptions) {
  expect_early_refusal({kGateGelu}, "activation is 0", [](ApiCall& c) { c.gate_gelu.activation = GQ_SILU; });
  expect_early_refusal({kGateGelu}, "clamp_value is -1", [](ApiCall& c) { c.gate_gelu.clamp_value = -1; });
  expect_early_refusal({kGateGelu}, "clamp_value is nan", [](ApiCall& c) { c.gate_gelu.clamp_value = NAN; });
}

TEST(Refusal, ClampValueWithConstrainLeftOut) {
  expect_early_refusal({kGateGelu}, "clamp_value is 4, but constrain is left out",
                       [](ApiCall& c) { c.gate_gelu.clamp_value = 4; });
  Sample call(kGateGelu);
  const Snapshot unclamped = call.result();
  call.gate_gelu.clamp_value = 0.25F;
  call.gate_gelu.constrain = 0;
  EXPECT_TRUE(call.result() == unclamped);
  call.gate_gelu.constrain = 1;
  EXPECT_FALSE(call.result() == unclamped);
}

TEST(Refusal, OptionsThatDidNotStartFromTheDefaults) {
  for (const Op op : kOps) {
    expect_early_refusal({op}, "zeros are not the defaults", [](ApiCall& c) {
      c.gate_gelu.stamp = c.dual_axis.stamp = c.mx.stamp = c.glu_quant.stamp = 0;
    });
  }
  expect_early_refusal({kGluMx, kGluBackward, kGluQuant}, "glu has stamp 0", [](ApiCall& c) { c.glu = {}; });
  expect_early_refusal({kMx}, "compiled for a later version", [](ApiCall& c) { c.mx.stamp += 8; });
}

TEST(Options, FieldsThatAProgramDoesNotKnowHaveTheirDefaults) {
  Sample call(kGluMx);
  const Snapshot expected = call.result();
  call.glu.stamp = GQ_STAMP + offsetof(gq_glu_options, up);
  call.up = call.x;  // past the end of that struct
  EXPECT_TRUE(call.result() == expected);
}

TEST(Pair, GivesTheBytesOfItsConcatenation) {
  for (const Op op : {kGateGelu, kDualAxis, kGluMx, kGluBackward, kGluQuant}) {
    Sample call(op, 70, 100);
    const Snapshot expected = call.result();
    split_into_pair(call);
    EXPECT_TRUE(call.result() == expected) << op;
  }
}

TEST(Refusal, Pairs) {
  const auto gated = {kGateGelu, kDualAxis, kGluMx, kGluBackward, kGluQuant};
  const auto paired = [](const Fault& fault) {
    return [=](ApiCall& c) {
      split_into_pair(c);
      fault(c);
    };
  };
  expect_early_refusal(gated, "up has shape [69, 96]", paired([](ApiCall& c) { --c.up.shape[0]; }));
  expect_early_refusal(gated, "up has dtype float16", paired([](ApiCall& c) { c.up.dtype = GQ_FLOAT16; }),
                       GQ_BAD_DTYPE);
  expect_early_refusal({kGluMx}, "gate is right", paired([](ApiCall& c) { c.glu.gate = GQ_GATE_RIGHT; }));
  expect_early_refusal({kDualAxis}, "activate_left is false",
                       paired([](ApiCall& c) { c.dual_axis.activate_left = false; }));
  EXPECT_STREQ(gq_last_error_argument(), "activate_left");
}

TEST(Refusal, DualAxisOptions) {
  struct Options {
    int32_t round_mode;
    int64_t scale_alg;
    int64_t dst_type;
    double max_dtype_value;
  };
  const auto refuses = [](const char* words, Options o) {
    expect_early_refusal({kDualAxis}, words, [=](ApiCall& c) {
      c.dual_axis = {c.dual_axis.stamp, true,   o.round_mode, o.scale_alg, o.dst_type,
                     o.max_dtype_value, nullptr};
    });
  };
  refuses("dst_type is 37", {GQ_ROUND_RINT, 0, 37, 0});
  refuses("dst_type is 4294967331", {GQ_ROUND_RINT, 0, (int64_t{1} << 32) + GQ_E5M2, 0});
  refuses("round_mode is stochastic", {GQ_ROUND_STOCHASTIC, 0, GQ_E2M1, 0});
  refuses("dst_type is 64", {GQ_ROUND_RINT, 0, GQ_NVFP4, 0});
  refuses("round_mode is 99", {99, 0, GQ_E2M1, 0});
  refuses("round_mode is floor, but e4m3", {GQ_ROUND_FLOOR, 0, GQ_E4M3, 0});
  refuses("round_mode is round, but e5m2", {GQ_ROUND_AWAY, 0, GQ_E5M2, 0});
  refuses("scale_alg is 2", {GQ_ROUND_RINT, 2, GQ_E4M3, 0});
  refuses("scale_alg is 1, but e1m2", {GQ_ROUND_RINT, 1, GQ_E1M2, 0});
  refuses("max_dtype_value is 6", {GQ_ROUND_RINT, 0, GQ_E2M1, 6});
  refuses("max_dtype_value is nan", {GQ_ROUND_RINT, 0, GQ_E2M1, NAN});
  expect_early_refusal(
      {kDualAxis}, "x has dtype float32", [](ApiCall& c) { c.x.dtype = GQ_FLOAT32; }, GQ_BAD_DTYPE);
}

TEST(Refusal, GluOptions) {
  const auto refuses = [](const char* words, const Fault& fault) {
    expect_early_refusal({kGluMx, kGluBackward, kGluQuant}, words, fault);
  };
  refuses("activation is 99", [](ApiCall& c) { c.glu.activation = 99; });
  refuses("gate is -1", [](ApiCall& c) { c.glu.gate = -1; });
  for (const float bad : {0.0F, -1.0F, NAN, INFINITY, 0x1p-65F}) {
    refuses("alpha is ", [=](ApiCall& c) { c.glu.alpha = bad; });
  }
  refuses("alpha is 2, but must be 1", [](ApiCall& c) {
    c.glu.activation = GQ_GELU;
    c.glu.alpha = 2;
  });
  for (const float bad : {-1.0F, NAN}) refuses("limit is ", [=](ApiCall& c) { c.glu.limit = bad; });
  for (const float bad : {INFINITY, NAN}) refuses("up_bias is ", [=](ApiCall& c) { c.glu.up_bias = bad; });
}

TEST(Refusal, MxOptions) {
  const auto quantizers = {kMx, kGluMx, kGluBackward};
  const auto all = {kMx, kGluMx, kGluBackward, kDequantize};
  expect_early_refusal(all, "fmt is 4", [](ApiCall& c) { c.mx.fmt = GQ_INT8; });
  expect_early_refusal(all, "axes is 3", [](ApiCall& c) { c.mx.axes = 3; });
  expect_early_refusal(all, "layout is 3", [](ApiCall& c) { c.mx.layout = 3; });
  expect_early_refusal(quantizers, "scale_rule is 99", [](ApiCall& c) { c.mx.scale_rule = 99; });
  expect_early_refusal(quantizers, "rounding is -1", [](ApiCall& c) { c.mx.rounding = -1; });
  expect_early_refusal(quantizers, "rounding is floor", [](ApiCall& c) { c.mx.rounding = GQ_ROUND_FLOOR; });
  expect_early_refusal({kDequantize}, "axes is 0", [](ApiCall& c) { c.mx.axes = GQ_AXES_BOTH; });
}

TEST(Refusal, GluQuantOptions) {
  expect_early_refusal({kGluQuant}, "fmt is e5m2", [](ApiCall& c) { c.glu_quant.fmt = GQ_E5M2; });
  expect_early_refusal({kGluQuant}, "block is 32", [](ApiCall& c) { c.glu_quant.block = 32; });
}

TEST(Refusal, GroupEnds) {
  const auto ends = [](std::array<int64_t, 3> values) {
    return [=](ApiCall& c) { std::ranges::copy(values, static_cast<int64_t*>(c.ends.data)); };
  };
  for (const Op op : {kDualAxis, kMx, kGluMx, kGluBackward, kDequantize}) {
    const std::string name = tensor_names(op)[4];
    expect_refusal(op, name + "[0] is -1", ends({-1, 5, 70}));
    expect_refusal(op, name + "[1] is 4", ends({5, 4, 70}));
    expect_refusal(op, name + "[2] is 71", ends({5, 6, 71}));
    expect_refusal(op, name + "[1] is 4294967301", ends({5, (int64_t{1} << 32) + 5, 70}));
    expect_refusal(op, name + "[2] is 69", ends({5, 6, 69}));
    expect_refusal(op, "if these are counts", ends({0, 35, 35}));
    expect_early_refusal({op}, name + " is empty", [](ApiCall& c) { c.ends.shape[0] = 0; });
  }
  expect_refusal(kMx, "allow_unused_rows", ends({5, 6, 69}));
  Sample allowed(kMx);
  ends({5, 6, 69})(allowed);
  allowed.mx.allow_unused_rows = true;
  EXPECT_EQ(allowed.run(), GQ_OK);
}

TEST(Refusal, OutputsTooLargeToExist) {
  // A row stride of 0 lets a small input claim any number of rows.
  ApiCall call{kMx};
  describe_inputs(call, int64_t{1} << 49, 1, 0);
  call.x.strides[0] = 0;
  call.mx.layout = GQ_LAYOUT_GEMM;
  EXPECT_TRUE(says(call.query(), GQ_BAD_VALUE, "row_scales would have shape"));
  describe_inputs(call, int64_t{1} << 31, 32, 1);
  EXPECT_TRUE(says(call.query(), GQ_BAD_VALUE, "group ends are int32"));
  describe_inputs(call, int64_t{1} << 32, int64_t{1} << 32, 0);
  EXPECT_TRUE(says(call.query(), GQ_BAD_VALUE, "v has shape [4294967296, 4294967296]"));
}

}  // namespace
}  // namespace gatequant::test
