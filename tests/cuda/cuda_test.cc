// What only the CUDA back end must pass, in the emulator and on a GPU alike.
#include <algorithm>
#include <list>

#include "ops/mx_call.h"
#include "tester/tester.h"

namespace gatequant::test {
namespace {

// Guarded tensors that are marked as a GPU's, so that planning does not read their group ends.
class DeviceTensors {
 public:
  explicit DeviceTensors(const Target& target) : memory_(target.memory) {}
  ~DeviceTensors() {
    if (memory_ != nullptr) memory_->release_all();
  }

  gq_tensor place(gq_tensor view, const void* contents = nullptr) {
    if (view.rank == 0) return view;
    const std::span<uint8_t> bytes = buffers_.emplace_back(extent_bytes(view), Guard::kAfter).bytes();
    std::ranges::fill(bytes, 0x3C);
    if (contents != nullptr) std::memcpy(bytes.data(), contents, bytes.size());
    view.data = memory_ != nullptr ? memory_->upload(bytes) : bytes.data();
    view.device = {GQ_CUDA, 0};
    return view;
  }

  template <class T>
  bool holds_only(const gq_tensor& tensor, T expected) {
    std::vector<T> values(extent_bytes(tensor) / sizeof(T));
    const std::span bytes(reinterpret_cast<uint8_t*>(values.data()), values.size() * sizeof(T));
    if (memory_ != nullptr) {
      memory_->download(tensor.data, bytes);
    } else {
      std::copy_n(static_cast<const uint8_t*>(tensor.data), bytes.size(), bytes.begin());
    }
    return std::ranges::count(values, expected) == std::ssize(values);
  }

 private:
  DeviceMemory* memory_;
  std::list<GuardedBuffer> buffers_;
};

constexpr int64_t kRows = 100;
constexpr int64_t kCols = 150;

class BrokenEnds : public testing::TestWithParam<std::vector<int64_t>> {
 protected:
  // Calls check(target, tensors, options) for each target and layout.
  template <class Check>
  static void for_each_setting(Check check) {
    for (const Target& target : targets()) {
      for (const int32_t layout : kLayouts) {
        SCOPED_TRACE(testing::Message() << target.name << ", layout " << layout);
        DeviceTensors tensors(target);
        const gq_tensor ends =
            tensors.place(gq_vector(nullptr, GQ_INT64, std::ssize(GetParam())), GetParam().data());
        gq_mx_options mx = gq_mx_defaults();
        mx.layout = layout;
        mx.group_ends = &ends;
        check(*target.backend, tensors, mx);
      }
    }
  }
};

gq_mx_outputs place_outputs(DeviceTensors& tensors, const MxCall& call) {
  gq_mx_outputs out;
  call.describe(&out);
  return {tensors.place(out.row_data),   tensors.place(out.row_scales),  tensors.place(out.col_data),
          tensors.place(out.col_scales), tensors.place(out.padded_ends), tensors.place(out.row_weight_grad)};
}

TEST_P(BrokenEnds, GiveNanScalesAndNothingStale) {
  for_each_setting([](const Backend& backend, DeviceTensors& tensors, const gq_mx_options& mx) {
    const gq_tensor x = tensors.place(gq_matrix(nullptr, GQ_BFLOAT16, kRows, 2 * kCols));
    const gq_tensor grad = tensors.place(gq_matrix(nullptr, GQ_BFLOAT16, kRows, kCols));
    const gq_tensor weight = tensors.place(gq_vector(nullptr, GQ_FLOAT32, kRows));
    gq_glu_options glu = gq_glu_defaults();
    glu.row_weight = &weight;
    for (MxCall call :
         {MxCall::identity(&x, mx), MxCall::glu(&x, glu, mx), MxCall::glu_backward(&grad, &x, glu, mx)}) {
      const gq_mx_outputs out = place_outputs(tensors, call);
      ASSERT_STREQ(backend.run(call.plan(&out), {}), nullptr);
      EXPECT_TRUE(tensors.holds_only<uint8_t>(out.row_scales, kNanScale));
      EXPECT_TRUE(tensors.holds_only<uint8_t>(out.col_scales, kNanScale));
      EXPECT_TRUE(tensors.holds_only<uint8_t>(out.row_data, 0));
      EXPECT_TRUE(tensors.holds_only<uint8_t>(out.col_data, 0));
      EXPECT_TRUE(tensors.holds_only<int32_t>(out.padded_ends, 0));
      EXPECT_TRUE(tensors.holds_only(out.row_weight_grad, kNanBits));
    }
  });
}

TEST_P(BrokenEnds, DequantizeToNans) {
  for_each_setting([](const Backend& backend, DeviceTensors& tensors, gq_mx_options mx) {
    mx.axes = GQ_AXES_COL;
    const gq_tensor out = tensors.place(gq_matrix(nullptr, GQ_BFLOAT16, kRows, kCols + 1));
    const gq_mx_outputs side = place_outputs(tensors, MxCall::identity(&out, mx));
    ASSERT_STREQ(backend.run(plan_dequantize(&side.col_data, &side.col_scales, mx, &out), {}), nullptr);
    EXPECT_TRUE(tensors.holds_only(out, narrow(Dtype::kBfloat16, NAN)));
  });
}

std::vector<int64_t> one_fault_among_many() {
  std::vector<int64_t> ends(300, kRows);
  ends[298] = kRows - 1;
  return ends;
}

using Ends = std::vector<int64_t>;
INSTANTIATE_TEST_SUITE_P(Cuda, BrokenEnds,
                         testing::Values(Ends{-1, kRows}, Ends{60, 40, kRows}, Ends{kRows + 1},
                                         Ends{INT64_MIN, INT64_MAX, kRows}, one_fault_among_many()));

TEST(Cuda, DualAxisEndsMustReachTheLastRow) {
  for (const Target& target : targets()) {
    DeviceTensors tensors(target);
    const std::array<int32_t, 2> short_ends = {40, kRows - 1};
    const gq_tensor ends = tensors.place(gq_vector(nullptr, GQ_INT32, 2), short_ends.data());
    const gq_tensor x = tensors.place(gq_matrix(nullptr, GQ_FLOAT16, kRows, 2 * kCols));
    MxCall call = MxCall::dual_axis(&x, &ends, gq_dual_axis_defaults());
    const gq_mx_outputs out = place_outputs(tensors, call);
    ASSERT_STREQ(target.backend->run(call.plan(&out), {}), nullptr);
    EXPECT_TRUE(tensors.holds_only<uint8_t>(out.row_scales, kNanScale));
    EXPECT_TRUE(tensors.holds_only<uint8_t>(out.col_scales, kNanScale));
  }
}

TEST(Cuda, AnyBlockCapGivesTheSameBytes) {
  for (const CallKind call : kCalls) {
    Case c = sized(call, 200, 416);
    c.group_ends = {0, 33, 34, 170};
    c.row_weight = true;
    for (const int32_t blocks : {1, 2, 7, 40}) {
      c.max_workers = blocks;
      c.mx.layout = blocks % 3;
      EXPECT_TRUE(matches_reference(c));
    }
  }
}

TEST(Cuda, MoreRowsThanAGridAxisAllows) {
  EXPECT_TRUE(matches_reference(sized(CallKind::kGateGelu, 2'200'000, 2)));
  EXPECT_TRUE(matches_reference(sized(CallKind::kGluQuant, 66'000, 2)));
}

// Aligned shapes take the wide loads and stores, which random ones seldom do throughout.
TEST(Cuda, WholeTilesInEveryLayout) {
  for (const CallKind call : kCalls) {
    Case c = sized(call, 64, 256);
    c.data = Data::kWide;
    for (const gq_dtype dtype : {GQ_BFLOAT16, GQ_FLOAT16, GQ_FLOAT32}) {
      for (const int32_t layout : kLayouts) {
        for (const gq_dtype fmt : {GQ_E4M3, GQ_E2M1}) {
          c.dtype = dtype;
          c.mx.layout = layout;
          c.mx.fmt = fmt;
          c.glu.gate = (c.glu.gate + 1) % 3;
          c.glu_quant.block = fmt == GQ_E4M3 ? kWideBlock : 0;
          EXPECT_TRUE(matches_reference(c));
        }
      }
    }
  }
}

// The recipes' division takes another path for tiny quotients, which depend on alpha.
TEST(Cuda, EveryGateAtTheExtremesOfAlpha) {
  for (const CallKind call : {CallKind::kGluQuant, CallKind::kGluBackwardMx}) {
    Case c = sized(call, 512, 128);
    c.data = Data::kEveryValue;
    c.dtype = GQ_FLOAT32;
    for (const float alpha : {0x1p-64F, 0x1p64F}) {
      c.glu.alpha = alpha;
      EXPECT_TRUE(matches_reference(c));
    }
  }
}

}  // namespace
}  // namespace gatequant::test
