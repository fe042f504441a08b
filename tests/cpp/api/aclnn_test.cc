// The Ascend-style calls give the C interface's bytes and refusals.
#include "gatequant/aclnn.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <string>

#include "api/api_call.h"

namespace gatequant::test {
namespace {

static_assert(ACL_FLOAT8_E5M2 == 35 && ACL_FLOAT8_E4M3FN == 36 && ACL_FLOAT4_E2M1 == 40 &&
              ACL_FLOAT4_E1M2 == 41 && ACL_SUCCESS == 0);

using Sizes = std::vector<int64_t>;
using AclTensor = std::shared_ptr<aclTensor>;

AclTensor create(const Sizes& dims, aclDataType dtype, const Sizes& strides, int64_t offset,
                 const Sizes& storage, void* data) {
  return {aclCreateTensor(dims.data(), dims.size(), dtype, strides.empty() ? nullptr : strides.data(), offset,
                          ACL_FORMAT_ND, storage.empty() ? nullptr : storage.data(), storage.size(), data),
          aclDestroyTensor};
}

// The same view, starting 16 bytes into a storage that ends where it ends.
AclTensor wrap(const gq_tensor& t) {
  if (t.rank == 0) return nullptr;
  const gq_tensor one = gq_vector(nullptr, t.dtype, 1);
  const int64_t size = gq_tensor_bytes(&one);
  const int64_t packed = t.dtype == GQ_E2M1 || t.dtype == GQ_E1M2 ? 2 : 1;
  Sizes dims(t.shape, t.shape + t.rank);
  Sizes strides(t.strides, t.strides + t.rank);
  dims.back() *= packed;
  strides.front() *= packed;
  return create(
      dims, static_cast<aclDataType>(t.dtype), strides, 16 / size * packed,
      {(16 + gq_tensor_bytes(&t)) / size * packed},
      t.data != nullptr ? reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(t.data) - 16) : nullptr);
}

// The aclTensors are gone by the time this returns.
aclnnStatus prepare(const ApiCall& c, const char* round_mode, aclOpExecutor** executor) {
  uint64_t size = 1;
  const gq_dual_axis_options& o = c.dual_axis;
  const aclnnStatus status = aclnnSwigluMxQuantWithDualAxisGetWorkspaceSize(
      wrap(c.x).get(), wrap(c.ends).get(), o.activate_left, round_mode, o.scale_alg, o.dst_type,
      o.max_dtype_value, wrap(c.out.row_data).get(), wrap(c.out.row_scales).get(), wrap(c.out.col_data).get(),
      wrap(c.out.col_scales).get(), &size, executor);
  EXPECT_EQ(size, status == ACL_SUCCESS ? 0 : 1);
  return status;
}

void expect_same_bytes(Sample& call, const char* round_mode) {
  const Snapshot poisoned = call.memory();
  aclOpExecutor* executor = nullptr;
  ASSERT_EQ(prepare(call, round_mode, &executor), ACL_SUCCESS) << aclGetRecentErrMsg();
  EXPECT_TRUE(call.memory() == poisoned);
  ASSERT_EQ(aclnnSwigluMxQuantWithDualAxis(nullptr, 0, executor, nullptr), ACL_SUCCESS);
  const Snapshot got = call.memory();
  EXPECT_TRUE(got == call.result());
}

testing::AssertionResult said(const std::string& words) {
  return testing::AssertionResult(std::string(aclGetRecentErrMsg()).find(words) != std::string::npos)
         << aclGetRecentErrMsg();
}

TEST(Aclnn, EveryMode) {
  constexpr std::array kRoundModes = {"rint", "floor", "round"};
  for (const gq_dtype dst_type : {GQ_E5M2, GQ_E4M3, GQ_E2M1, GQ_E1M2}) {
    const bool fp4 = dst_type >= GQ_E2M1;
    for (int32_t mode = 0; mode < (fp4 ? 3 : 2); ++mode) {
      for (const bool left : {true, false}) {
        ApiCall settings{.op = Op::kDualAxis,
                         .dual_axis = {gq_dual_axis_defaults().stamp, left, fp4 ? mode : 0, fp4 ? 0 : mode,
                                       dst_type, 0, nullptr}};
        settings.x.dtype = left ? GQ_BFLOAT16 : GQ_FLOAT16;
        Sample call(settings, 70, 98);
        if (left) call.set_pitch(call.x, 200);
        if (left) call.set_pitch(call.out.col_data, 101);
        expect_same_bytes(call, kRoundModes[settings.dual_axis.round_mode]);
      }
    }
  }
}

TEST(Aclnn, NoGroupsAndNoRoundMode) {
  Sample call(Op::kDualAxis);
  call.ends = {};
  call.out.col_scales.shape[0] = 2;
  expect_same_bytes(call, nullptr);
}

TEST(Aclnn, NoRows) {
  Sample call(Op::kDualAxis, 0, 64);
  expect_same_bytes(call, "rint");
}

TEST(Aclnn, FirstPhaseRefusals) {
  const Sample valid(
      {.op = Op::kDualAxis, .dual_axis = {gq_dual_axis_defaults().stamp, true, 0, 0, GQ_E2M1, 0, nullptr}},
      70, 96);
  const auto refuses = [&](const char* words, auto fault, const char* round_mode = "rint") {
    ApiCall call = valid;
    fault(call);
    aclOpExecutor* executor = nullptr;
    EXPECT_NE(prepare(call, round_mode, &executor), ACL_SUCCESS);
    EXPECT_TRUE(said(words));
    EXPECT_EQ(executor, nullptr);
  };
  refuses("roundMode is \"ceil\"", [](ApiCall&) {}, "ceil");
  refuses("x is null", [](ApiCall& c) { c.x = {}; });
  refuses("mxScale2 is null", [](ApiCall& c) { c.out.col_scales = {}; });
  refuses("scale_alg is 1", [](ApiCall& c) { c.dual_axis.scale_alg = 1; });
  refuses("max_dtype_value is 6", [](ApiCall& c) { c.dual_axis.max_dtype_value = 6; });
  refuses("y1 has dtype e2m1, but must be e1m2", [](ApiCall& c) { c.dual_axis.dst_type = GQ_E1M2; });
  refuses("mx_scale2 has shape [3, 96, 2]", [](ApiCall& c) { --c.out.col_scales.shape[0]; });
  refuses("must have shape [70, 48] (FP4 columns", [](ApiCall& c) { --c.out.col_data.shape[1]; });
  refuses("y2 overlaps y1", [](ApiCall& c) { c.out.col_data.data = c.out.row_data.data; });
  EXPECT_EQ(prepare(valid, "rint", nullptr), GQ_BAD_VALUE);
  EXPECT_TRUE(said("executor is null"));
}

TEST(Aclnn, GroupEndsAreReadInTheSecondPhase) {
  Sample call(Op::kDualAxis);
  static_cast<int64_t*>(call.ends.data)[2] = 69;
  const Snapshot before = call.memory();
  aclOpExecutor* executor = nullptr;
  ASSERT_EQ(prepare(call, "rint", &executor), ACL_SUCCESS);
  EXPECT_EQ(aclnnSwigluMxQuantWithDualAxis(nullptr, 0, executor, nullptr), GQ_BAD_VALUE);
  EXPECT_TRUE(said("group_index[2] is 69"));
  EXPECT_TRUE(call.memory() == before);
}

// LeakSanitizer sees whether the executors are released.
TEST(Aclnn, ExecutorsThatDoNotRun) {
  Sample call(Op::kDualAxis);
  aclOpExecutor* executor = nullptr;
  EXPECT_EQ(aclnnSwigluMxQuantWithDualAxis(nullptr, 0, nullptr, nullptr), GQ_BAD_VALUE);
  ASSERT_EQ(prepare(call, "rint", &executor), ACL_SUCCESS);
  EXPECT_EQ(aclDestroyAclOpExecutor(executor), ACL_SUCCESS);
  if (gq_built_with_cuda()) return;
  ASSERT_EQ(prepare(call, "rint", &executor), ACL_SUCCESS);
  EXPECT_EQ(aclnnSwigluMxQuantWithDualAxis(nullptr, 0, executor, &call), GQ_DEVICE_ERROR);
  EXPECT_TRUE(said("has no CUDA"));
}

TEST(Aclnn, FaultyTensors) {
  std::array<uint16_t, 32> data{};
  const auto refuses = [&](const char* words, const Sizes& dims, aclDataType dtype, const Sizes& strides,
                           int64_t offset = 0) {
    EXPECT_EQ(create(dims, dtype, strides, offset, {4, 8}, data.data()), nullptr);
    EXPECT_TRUE(said(words));
  };
  EXPECT_NE(create({4, 8}, ACL_BF16, {}, 0, {4, 8}, data.data()), nullptr);
  refuses("storageDims gives 64 bytes, but the view ends at byte 66", {4, 8}, ACL_BF16, {}, 1);
  refuses("storageDims gives 16 bytes", {4, 8}, ACL_FLOAT4_E2M1, {10, 1});
  refuses("offset comes to -1", {4, 8}, ACL_BF16, {}, -1);
  refuses("viewDimsNum is 4", {1, 1, 4, 8}, ACL_BF16, {});
  refuses("viewDims holds", {2, INT64_MAX, 4}, ACL_BF16, {});
  refuses("the last of viewDims is 7", {4, 7}, ACL_FLOAT4_E1M2, {8, 1});
  refuses("a stride is 7", {4, 6}, ACL_FLOAT4_E2M1, {7, 1});
  refuses("the last stride is 2", {2, 2}, ACL_FLOAT4_E2M1, {8, 2});
  refuses("offset is 1", {2, 2}, ACL_FLOAT4_E2M1, {}, 1);
  EXPECT_EQ(aclCreateTensor(nullptr, 2, ACL_BF16, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, nullptr), nullptr);
  EXPECT_TRUE(said("viewDims is null"));
}

}  // namespace
}  // namespace gatequant::test
