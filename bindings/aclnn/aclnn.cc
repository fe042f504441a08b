// Translates aclnn's tensors and parameters for the C interface, which checks and runs the operator.
#include "gatequant/aclnn.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string_view>

#include "api/status.h"
#include "numerics/choices.h"

struct aclTensor {
  gq_tensor view;
};

struct aclOpExecutor {
  gq_tensor x;
  gq_tensor group_index;
  bool grouped;
  gq_dual_axis_options options;
  gq_mx_outputs out;

  const gq_tensor* groups() const { return grouped ? &group_index : nullptr; }
};

namespace gatequant {
namespace {

thread_local LastError recent_error{};

void forward(gq_status status) {
  if (status != GQ_OK) fail(status, "", gq_last_error());
}

bool is_fp4(gq_dtype dtype) { return dtype == GQ_E2M1 || dtype == GQ_E1M2; }

int64_t product(const char* name, std::span<const int64_t> dims) {
  int64_t values = 1;
  for (const int64_t size : dims) {
    require(size >= 0 && !__builtin_mul_overflow(values, size, &values), name, " holds ", size,
            ", but sizes must not be negative or overflow when multiplied");
  }
  return values;
}

// aclnn counts FP4 values, and the C interface counts their bytes.
int64_t halved(const char* what, int64_t values) {
  require(values % 2 == 0, what, " is ", values, ", but must be even: FP4 packs two values to a byte");
  return values / 2;
}

gq_tensor view_of(std::span<const int64_t> dims, gq_dtype dtype, const int64_t* strides) {
  gq_tensor view{nullptr, dtype, {GQ_CPU, 0}, static_cast<int32_t>(dims.size()), {}, {}};
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    view.shape[dim] = dims[dim];
    view.strides[dim] = strides != nullptr ? strides[dim] : product("viewDims", dims.subspan(dim + 1));
    if (!is_fp4(dtype)) continue;
    if (dim + 1 == dims.size()) {
      view.shape[dim] = halved("the last of viewDims", dims[dim]);
      require(dims[dim] == 0 || view.strides[dim] == 1, "", "the last stride is ", view.strides[dim],
              ", but must be 1 for FP4");
    } else if (dims[dim] > 1) {
      view.strides[dim] = halved("a stride", view.strides[dim]);
    }
  }
  return view;
}

int64_t bytes_of(const char* name, gq_dtype dtype, int64_t elements) {
  const gq_tensor run = gq_vector(nullptr, dtype, elements);
  const int64_t bytes = gq_tensor_bytes(&run);
  require(bytes >= 0, name, " comes to ", elements,
          " elements, but must not be negative or beyond any memory");
  return bytes;
}

int32_t rounding_named(std::string_view name) {
  for (const Choice<Rounding>& choice : kChoices<Rounding>) {
    if (name == choice.word && choice.value != Rounding::kStochastic)
      return static_cast<int32_t>(choice.value);
  }
  fail(GQ_BAD_VALUE, "roundMode", " is \"", name, "\", but must be rint, floor or round");
}

const gq_tensor& given(const char* name, const aclTensor* tensor) {
  require(tensor != nullptr, name, " is null, but is required");
  return tensor->view;
}

// An empty tensor has no address to tell its device by, so it joins the others.
void find_devices(aclOpExecutor& call) {
  const std::array tensors = {&call.x,
                              &call.group_index,
                              &call.out.row_data,
                              &call.out.row_scales,
                              &call.out.col_data,
                              &call.out.col_scales};
  gq_device others{GQ_CPU, 0};
  for (gq_tensor* tensor : tensors) {
    if (gq_tensor_bytes(tensor) > 0) others = tensor->device = gq_device_of(tensor->data);
  }
  for (gq_tensor* tensor : tensors) {
    if (gq_tensor_bytes(tensor) <= 0) tensor->device = others;
  }
}

void check(const aclOpExecutor& call) {
  const gq_status status =
      gq_swiglu_mx_quant_with_dual_axis_check(&call.x, call.groups(), &call.options, &call.out);
  const std::string_view argument = gq_last_error_argument();
  if (status == GQ_BAD_VALUE && is_fp4(call.out.row_data.dtype) && (argument == "y1" || argument == "y2")) {
    fail(status, "", gq_last_error(), " (FP4 columns and strides are counted here in bytes of two values)");
  }
  forward(status);
}

}  // namespace
}  // namespace gatequant

using namespace gatequant;

const char* aclGetRecentErrMsg() { return recent_error.message.data(); }

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* stride, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageDimsNum, void* data) {
  aclTensor* tensor = nullptr;
  status_of(recent_error, [&] {
    require(format == ACL_FORMAT_ND, "format", " is ", static_cast<int>(format),
            ", but must be ACL_FORMAT_ND");
    require(viewDimsNum <= GQ_MAX_RANK, "viewDimsNum", " is ", viewDimsNum, ", but must be at most ",
            +GQ_MAX_RANK);
    require(viewDims != nullptr || viewDimsNum == 0, "viewDims", " is null, but viewDimsNum is ",
            viewDimsNum);
    const auto dtype = static_cast<gq_dtype>(dataType);
    gq_tensor view = view_of({viewDims, viewDimsNum}, dtype, stride);
    const int64_t start = bytes_of("offset", dtype, is_fp4(dtype) ? halved("offset", offset) : offset);
    const int64_t extent = gq_tensor_bytes(&view);
    if (storageDims != nullptr && extent > 0) {
      const int64_t values = product("storageDims", {storageDims, storageDimsNum});
      const int64_t storage = bytes_of("storageDims", dtype, is_fp4(dtype) ? values / 2 : values);
      require(start + extent <= storage, "storageDims", " gives ", storage,
              " bytes, but the view ends at byte ", start + extent);
    }
    if (data != nullptr) view.data = static_cast<std::byte*>(data) + start;
    tensor = new aclTensor{view};
  });
  return tensor;
}

int aclDestroyTensor(const aclTensor* tensor) {
  delete tensor;
  return ACL_SUCCESS;
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  delete executor;
  return ACL_SUCCESS;
}

aclnnStatus aclnnSwigluMxQuantWithDualAxisGetWorkspaceSize(
    const aclTensor* x, const aclTensor* groupIndex, bool activateLeft, const char* roundMode,
    int64_t scaleAlg, int64_t dstType, double maxDtypeValue, const aclTensor* y1, const aclTensor* mxScale1,
    const aclTensor* y2, const aclTensor* mxScale2, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return status_of(recent_error, [&] {
    require(executor != nullptr, "executor", " is null, but is required");
    require(workspaceSize != nullptr, "workspaceSize", " is null, but is required");
    const int32_t rounding = rounding_named(roundMode != nullptr ? roundMode : "rint");
    aclOpExecutor call{
        given("x", x),
        groupIndex != nullptr ? groupIndex->view : gq_tensor{},
        groupIndex != nullptr,
        {gq_dual_axis_defaults().stamp, activateLeft, rounding, scaleAlg, dstType, maxDtypeValue, nullptr},
        {}};
    call.out.row_data = given("y1", y1);
    call.out.row_scales = given("mxScale1", mxScale1);
    call.out.col_data = given("y2", y2);
    call.out.col_scales = given("mxScale2", mxScale2);
    find_devices(call);
    check(call);
    *executor = new aclOpExecutor(call);
    *workspaceSize = 0;
  });
}

aclnnStatus aclnnSwigluMxQuantWithDualAxis(void* /*workspace*/, uint64_t /*workspaceSize*/,
                                           aclOpExecutor* executor, aclrtStream stream) {
  const std::unique_ptr<aclOpExecutor> call(executor);
  return status_of(recent_error, [&] {
    require(call != nullptr, "executor", " is null, but must come from the GetWorkspaceSize call");
    // Without CUDA every address looks like the host's, and a stream is the only sign that it is not.
    if (stream != nullptr && !gq_built_with_cuda()) {
      fail(GQ_DEVICE_ERROR, "stream", " is ", stream,
           ", but must be null: this build of gatequant has no CUDA");
    }
    const gq_context context{0, nullptr, nullptr, stream};
    forward(
        gq_swiglu_mx_quant_with_dual_axis(&call->x, call->groups(), &call->options, &call->out, &context));
  });
}
