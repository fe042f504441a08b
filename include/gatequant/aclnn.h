/* Ascend-style calls, in the library gatequant::aclnn. docs/ascend.md maps them to gatequant's own.
 *
 * Compatible in source with the two-phase aclnn convention, not in binary: only the FP8 and FP4 element
 * formats have Ascend's numbers. Memory is the caller's, on the host or a CUDA device. */
#ifndef GATEQUANT_ACLNN_H_
#define GATEQUANT_ACLNN_H_

#include "gatequant.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct aclTensor aclTensor;
typedef struct aclOpExecutor aclOpExecutor;
typedef void* aclrtStream; /* a cudaStream_t, or null */

/* ACL_SUCCESS, or one of the failures of gq_status. */
typedef gq_status aclnnStatus;
enum { ACL_SUCCESS = GQ_OK };

typedef enum aclDataType {
  ACL_FLOAT16 = GQ_FLOAT16,
  ACL_BF16 = GQ_BFLOAT16,
  ACL_INT32 = GQ_INT32,
  ACL_INT64 = GQ_INT64,
  ACL_FLOAT8_E8M0 = GQ_E8M0,
  ACL_FLOAT8_E5M2 = GQ_E5M2,
  ACL_FLOAT8_E4M3FN = GQ_E4M3,
  ACL_FLOAT4_E2M1 = GQ_E2M1,
  ACL_FLOAT4_E1M2 = GQ_E1M2
} aclDataType;

typedef enum aclFormat { ACL_FORMAT_ND = 1 } aclFormat;

/* A view that starts `offset` elements into `data`, or null if the description is faulty. Sizes, strides
 * and the offset count values, for FP4 too. A null `stride` means dense. The view must lie within
 * `storageDims`, unless that is null. The arrays are copied. */
GQ_API aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                                  const int64_t* stride, int64_t offset, aclFormat format,
                                  const int64_t* storageDims, uint64_t storageDimsNum, void* data);
GQ_API int aclDestroyTensor(const aclTensor* tensor);

/* Checks all but the values in groupIndex, and makes an executor, which needs the tensors' memory but not
 * the aclTensors. groupIndex may be null, and a null roundMode means "rint". The workspace size is 0. */
GQ_API aclnnStatus aclnnSwigluMxQuantWithDualAxisGetWorkspaceSize(
    const aclTensor* x, const aclTensor* groupIndex, bool activateLeft, const char* roundMode,
    int64_t scaleAlg, int64_t dstType, double maxDtypeValue, const aclTensor* y1, const aclTensor* mxScale1,
    const aclTensor* y2, const aclTensor* mxScale2, uint64_t* workspaceSize, aclOpExecutor** executor);

/* Runs, and releases the executor, whatever the status. */
GQ_API aclnnStatus aclnnSwigluMxQuantWithDualAxis(void* workspace, uint64_t workspaceSize,
                                                  aclOpExecutor* executor, aclrtStream stream);

/* Releases an executor that will not be run. */
GQ_API aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

/* The message of this thread's latest failure in these calls. */
GQ_API const char* aclGetRecentErrMsg(void);

#ifdef __cplusplus
}
#endif

#endif /* GATEQUANT_ACLNN_H_ */
