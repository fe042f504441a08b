// The views that the C interface accepts, and those that it describes.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "api/api_call.h"

namespace gatequant::test {
namespace {

using Sizes = std::vector<int64_t>;

Sizes shape(const gq_tensor& tensor) { return {tensor.shape, tensor.shape + tensor.rank}; }

int64_t bytes(gq_tensor tensor) { return gq_tensor_bytes(&tensor); }

// Whether `wide` has the rows of the dense matrix, and only poison between them.
bool holds_spaced(const gq_tensor& wide, const gq_tensor& dense) {
  const int64_t size = bytes(gq_vector(nullptr, dense.dtype, 1));
  std::vector<uint8_t> expected(bytes(wide), kPoison);
  for (int64_t row = 0; row < dense.shape[0]; ++row) {
    std::copy_n(&bytes_of(dense)[row * dense.strides[0] * size], dense.shape[1] * size,
                &expected[row * wide.strides[0] * size]);
  }
  return std::ranges::equal(expected, bytes_of(wide));
}

class EachOp : public testing::TestWithParam<Op> {};
INSTANTIATE_TEST_SUITE_P(Tensors, EachOp, testing::ValuesIn(kOps), testing::PrintToStringParamName());

TEST_P(EachOp, RowStridesChangeNoBytes) {
  Sample dense(GetParam());
  Sample wide(GetParam());
  for (gq_tensor* matrix : {&wide.x, &wide.grad, &wide.out.row_data, &wide.out.col_data}) {
    if (matrix->rank != 0) wide.set_pitch(*matrix, matrix->shape[1] + 7);
  }
  dense.result();
  wide.result();
  for (size_t i = 0; i < dense.tensors().size(); ++i) {
    const gq_tensor& want = *dense.tensors()[i];
    const gq_tensor& got = *wide.tensors()[i];
    EXPECT_TRUE(want.rank == 2 ? holds_spaced(got, want) : std::ranges::equal(bytes_of(got), bytes_of(want)))
        << "tensor " << i;
  }
}

TEST_P(EachOp, TensorsMayTouch) {
  Sample apart(GetParam(), 64, 128);
  apart.result();
  std::vector<uint8_t> arena(1 << 18);
  ApiCall packed = apart;
  uint8_t* next = arena.data();
  for (gq_tensor* tensor : packed.tensors()) {
    if (!packed.writes(tensor)) std::ranges::copy(bytes_of(*tensor), next);
    tensor->data = next;
    next += bytes(*tensor);
  }
  ASSERT_EQ(packed.run(), GQ_OK) << gq_last_error();
  for (size_t i = 0; i < apart.tensors().size(); ++i) {
    EXPECT_TRUE(std::ranges::equal(bytes_of(*packed.tensors()[i]), bytes_of(*apart.tensors()[i])));
  }
}

TEST_P(EachOp, EmptyTensorsNeedNoDataOrTime) {
  for (const auto& [rows, cols] :
       {std::pair<int64_t, int64_t>{0, 0}, {0, int64_t{1} << 40}, {int64_t{1} << 40, 0}}) {
    ApiCall call{GetParam()};
    call.glu_quant.block = 128;
    describe_inputs(call, rows, cols, 0);
    call.row_weight = {};
    if (call.op == Op::kGluQuant) call.factors = {};
    if (bytes(call.factors) > 0) continue;
    ASSERT_EQ(call.query(), GQ_OK) << gq_last_error();
    EXPECT_EQ(call.run(), GQ_OK) << gq_last_error();
  }
}

TEST(Tensors, InputsMayOverlapAndRepeatARow) {
  Sample call(Op::kGluBackward);
  call.row_weight = {};
  call.grad.data = call.x.data;
  call.x.strides[0] = call.grad.strides[0] = 0;
  call.result();
  const auto data = bytes_of(call.out.row_data);
  EXPECT_TRUE(std::ranges::equal(data.first(192), data.last(192)));
  EXPECT_LT(std::ranges::count(data, kPoison), std::ssize(data) / 8);
}

TEST(Tensors, Int32EndsEqualInt64Ends) {
  Sample call(Op::kDualAxis);
  const Snapshot expected = call.result();
  const std::array<int32_t, 3> narrow = {43, 43, 70};
  call.ends = gq_vector(narrow.data(), GQ_INT32, 3);
  EXPECT_TRUE(call.result() == expected);
}

TEST(Tensors, NullOptionsAreTheDefaults) {
  Sample call(Op::kDualAxis);
  call.dual_axis = {gq_dual_axis_defaults().stamp, true, GQ_ROUND_RINT, 0, 35, 0, nullptr};
  const Snapshot expected = call.result();
  std::ranges::fill(bytes_of(call.out.row_data), kPoison);
  ASSERT_EQ(gq_swiglu_mx_quant_with_dual_axis(&call.x, &call.ends, nullptr, &call.out, nullptr), GQ_OK);
  EXPECT_TRUE(call.memory() == expected);
}

TEST(Tensors, DualAxisShapes) {
  ApiCall call{Op::kDualAxis};
  call.dual_axis.dst_type = GQ_E2M1;
  describe_inputs(call, 130, 70, 0);
  call.x.device = {GQ_CUDA, 3};
  ASSERT_EQ(call.query(), GQ_OK);
  EXPECT_EQ(shape(call.out.row_data), (Sizes{130, 35}));
  EXPECT_EQ(shape(call.out.row_scales), (Sizes{130, 2, 2}));
  EXPECT_EQ(shape(call.out.col_data), (Sizes{130, 35}));
  EXPECT_EQ(shape(call.out.col_scales), (Sizes{3, 70, 2}));
  EXPECT_EQ(call.out.col_scales.device.index, 3);
  EXPECT_EQ(call.out.padded_ends.rank, 0);
  describe_inputs(call, 130, 70, 5);
  ASSERT_EQ(call.query(), GQ_OK);
  EXPECT_EQ(shape(call.out.col_scales), (Sizes{7, 70, 2}));
}

TEST(Tensors, Bytes) {
  gq_tensor matrix = gq_matrix(nullptr, GQ_FLOAT32, 3, 5);
  EXPECT_EQ(bytes(matrix), 60);
  matrix.strides[0] = 8;
  EXPECT_EQ(bytes(matrix), 84);
  matrix.strides[0] = INT64_MAX;
  EXPECT_EQ(bytes(matrix), -1);
  matrix.shape[1] = 0;
  EXPECT_EQ(bytes(matrix), 0);
  EXPECT_EQ(bytes(gq_vector(nullptr, GQ_INT64, -1)), -1);
  EXPECT_EQ(bytes(gq_matrix(nullptr, GQ_INT8, INT64_MAX, INT64_MAX)), -1);
  EXPECT_EQ(gq_tensor_bytes(nullptr), -1);
  EXPECT_EQ(gq_device_of(&matrix).type, GQ_CPU);
}

}  // namespace
}  // namespace gatequant::test
