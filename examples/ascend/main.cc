// SwigluMxQuantWithDualAxis through the two-phase aclnn convention, on host memory, into FP4.
#include <gatequant/aclnn.h>

#include <cstdio>
#include <memory>
#include <vector>

namespace {

using TensorPtr = std::unique_ptr<aclTensor, decltype(&aclDestroyTensor)>;

TensorPtr dense(const std::vector<int64_t>& shape, aclDataType dtype, void* data) {
  return {aclCreateTensor(shape.data(), shape.size(), dtype, nullptr, 0, ACL_FORMAT_ND, shape.data(),
                          shape.size(), data),
          aclDestroyTensor};
}

}  // namespace

int main() {
  constexpr int64_t kRows = 128;
  constexpr int64_t kCols = 64;
  constexpr int64_t kGroups = 2;
  constexpr int64_t kScaleRows = kRows / 64 + kGroups;
  constexpr uint16_t kThree = 0x4040;  // in bfloat16

  std::vector<uint16_t> x_data(kRows * 2 * kCols, kThree);
  std::vector<int64_t> ends = {44, kRows};
  std::vector<uint8_t> y1_data(kRows * kCols / 2);  // two FP4 values a byte
  std::vector<uint8_t> y2_data(kRows * kCols / 2);
  std::vector<uint8_t> scale1_data(kRows * (kCols / 64) * 2);
  std::vector<uint8_t> scale2_data(kScaleRows * kCols * 2);

  const TensorPtr x = dense({kRows, 2 * kCols}, ACL_BF16, x_data.data());
  const TensorPtr group_index = dense({kGroups}, ACL_INT64, ends.data());
  const TensorPtr y1 = dense({kRows, kCols}, ACL_FLOAT4_E2M1, y1_data.data());
  const TensorPtr y2 = dense({kRows, kCols}, ACL_FLOAT4_E2M1, y2_data.data());
  const TensorPtr scale1 = dense({kRows, kCols / 64, 2}, ACL_FLOAT8_E8M0, scale1_data.data());
  const TensorPtr scale2 = dense({kScaleRows, kCols, 2}, ACL_FLOAT8_E8M0, scale2_data.data());

  uint64_t workspace_size = 0;
  aclOpExecutor* executor = nullptr;
  aclnnStatus status = aclnnSwigluMxQuantWithDualAxisGetWorkspaceSize(
      x.get(), group_index.get(), true, "rint", 0, ACL_FLOAT4_E2M1, 0.0, y1.get(), scale1.get(), y2.get(),
      scale2.get(), &workspace_size, &executor);
  if (status == ACL_SUCCESS)
    status = aclnnSwigluMxQuantWithDualAxis(nullptr, workspace_size, executor, nullptr);
  if (status != ACL_SUCCESS) {
    std::fprintf(stderr, "%s\n", aclGetRecentErrMsg());
    return 1;
  }
  // SiLU(3) * 3 = 8.57 is stored as 4 (code 6) under the scale 2 (byte 128).
  std::printf("y1[0] = 0x%02x, mxScale1[0] = %d\n", y1_data[0], scale1_data[0]);
  std::printf("y2[0] = 0x%02x, mxScale2[0] = %d\n", y2_data[0], scale2_data[0]);
}
