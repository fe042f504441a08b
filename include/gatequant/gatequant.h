/* The C interface of gatequant. docs/operators.md says what each call computes.
 *
 * Every call may be made from many threads at once. A call checks all its arguments before it
 * writes anything. Null options or a null context mean the defaults.
 *
 * Each operator has a query, named *_outputs, that describes the outputs for the given inputs: it fills
 * in everything except `data`, and reads no tensor's memory. Allocate gq_tensor_bytes() for each. */
#ifndef GATEQUANT_GATEQUANT_H_
#define GATEQUANT_GATEQUANT_H_

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "choices.h"

#define GQ_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Statuses ---- */

typedef int32_t gq_status;
enum {
  GQ_OK = 0,
  GQ_BAD_VALUE = 1,
  GQ_BAD_DTYPE = 2,
  GQ_OUT_OF_MEMORY = 3,
  GQ_DEVICE_ERROR = 4, /* CUDA failed, or this build has no CUDA */
  GQ_SYSTEM_ERROR = 5
};

/* The message of this thread's latest failure, and the name of the argument at fault, or "" if none is.
 * They last until this thread's next failure. */
GQ_API const char* gq_last_error(void);
GQ_API const char* gq_last_error_argument(void);

/* ---- Tensors ---- */

typedef int32_t gq_dtype;
enum { GQ_DTYPES(GQ_C_ENUMERATOR) GQ_SCHEMES(GQ_C_ENUMERATOR) };

enum { GQ_CPU = 0, GQ_CUDA = 1 };
enum { GQ_MAX_RANK = 3 };

typedef struct gq_device {
  int32_t type;
  int32_t index;
} gq_device;

/* A view of the caller's memory. Inputs and quantized data may have any row stride (column stride,
 * where the layout is column-major); all else is dense. In an output, rank 0 means "not produced". */
typedef struct gq_tensor {
  void* data;
  gq_dtype dtype;
  gq_device device;
  int32_t rank;
  int64_t shape[GQ_MAX_RANK];
  int64_t strides[GQ_MAX_RANK]; /* in elements */
} gq_tensor;

/* Dense views of CPU memory. */
GQ_API gq_tensor gq_vector(const void* data, gq_dtype dtype, int64_t length);
GQ_API gq_tensor gq_matrix(const void* data, gq_dtype dtype, int64_t rows, int64_t cols);

/* The bytes from a view's first element to the end of its last, or -1 if it is malformed. */
GQ_API int64_t gq_tensor_bytes(const gq_tensor* tensor);

/* Where an address lies. It asks the CUDA driver, which starts it: name the device where you know it.
 * Managed memory counts as CUDA's, and pinned memory as the CPU's. If a driver is there but cannot answer,
 * the result is cuda:0, so that a call reports the driver's error. */
GQ_API gq_device gq_device_of(const void* address);

/* ---- Execution ---- */

typedef void (*gq_task)(void* task_data, int32_t index);

typedef struct gq_context {
  /* The most CPU threads, or CUDA blocks, to use. 0 means as many as help. */
  int32_t max_workers;
  /* Calls task(task_data, i) for each i in [0, count), on any threads and in any order, and returns
   * when all have. Null means the library's own thread pool. */
  void (*parallel_for)(void* user_data, int32_t count, gq_task task, void* task_data);
  void* user_data;
  /* The cudaStream_t for CUDA tensors. */
  void* stream;
} gq_context;

GQ_API const char* gq_version(void);
/* "avx512", "avx2", "neon" or "reference", as capped by GATEQUANT_ISA. Null, with a message in
 * gq_last_error(), if that variable holds another word. */
GQ_API const char* gq_cpu_isa(void);
/* The threads that a call may use when max_workers is 0. */
GQ_API int32_t gq_default_workers(void);
GQ_API bool gq_built_with_cuda(void);

/* ---- Options ---- */

enum { GQ_ACTIVATIONS(GQ_C_ENUMERATOR) };
enum { GQ_GATES(GQ_C_ENUMERATOR) };
enum { GQ_AXES(GQ_C_ENUMERATOR) };
enum { GQ_SCALE_RULES(GQ_C_ENUMERATOR) };
enum { GQ_ROUNDINGS(GQ_C_ENUMERATOR) };
enum { GQ_LAYOUTS(GQ_C_ENUMERATOR) };
enum { GQ_AMAX_SCOPES(GQ_C_ENUMERATOR) };
enum { GQ_LEFT_OUT = -1 };

/* Start each struct from its gq_*_defaults(), which sets `stamp`; one without it is refused. The stamp holds
 * the struct's size, so a later library gives its defaults to the fields that your program does not know.
 * New fields go at the end, and a struct never ends in padding.
 *
 * `up` is null, or the [M, N] up half. `x` is then the gate alone. */

typedef struct gq_gate_gelu_options {
  uint32_t stamp;
  int32_t constrain; /* true, false, or GQ_LEFT_OUT, which is false but refuses another clamp_value */
  float clamp_value;
  int32_t activation; /* GQ_GELU_TANH or GQ_GELU */
  const gq_tensor* up;
} gq_gate_gelu_options;

typedef struct gq_dual_axis_options {
  uint32_t stamp;
  bool activate_left;
  int32_t round_mode; /* GQ_ROUND_* */
  int64_t scale_alg;
  int64_t dst_type;
  double max_dtype_value;
  const gq_tensor* up;
} gq_dual_axis_options;

typedef struct gq_glu_options {
  uint32_t stamp;
  int32_t activation;
  int32_t gate;
  float alpha;
  float limit; /* INFINITY for none */
  float up_bias;
  const gq_tensor* row_weight; /* float32 [M], or null */
  const gq_tensor* up;
} gq_glu_options;

typedef struct gq_mx_options {
  uint32_t stamp;
  gq_dtype fmt;
  int32_t axes;
  int32_t scale_rule; /* GQ_LEFT_OUT for the format's own */
  int32_t rounding;
  int32_t layout;
  bool allow_unused_rows;      /* lets the last group end before the last row */
  const gq_tensor* group_ends; /* int32 or int64 [G], or null */
  bool square;
  bool hadamard;
  int32_t amax_scope;
  const gq_tensor* amax;         /* NVFP4's, if not measured: float32, one for each of the scope, or [G] */
  const gq_tensor* global_scale; /* only for dequantizing NVFP4: the side's */
  const gq_tensor* seed;         /* for stochastic rounding: int64 [1], on the CPU or on the call's device */
  int64_t first_row;             /* where a part lies in a whole matrix, whose random bits it is to have */
  int64_t first_col;
} gq_mx_options;

typedef struct gq_glu_quant_options {
  uint32_t stamp;
  gq_dtype fmt;            /* GQ_INT8 or GQ_E4M3 */
  int64_t block;           /* 0 for one scale a row, or 128 */
  const gq_tensor* smooth; /* float32 [N], or null */
} gq_glu_quant_options;

enum { GQ_STAMP = 0x67710000 };

/* Inline, so that the size is the one that your program was compiled with. Other fields are 0. */
#define GQ_DEFAULTS(name, settings)                              \
  static inline gq_##name##_options gq_##name##_defaults(void) { \
    gq_##name##_options o;                                       \
    memset(&o, 0, sizeof o);                                     \
    o.stamp = GQ_STAMP + sizeof o;                               \
    (settings);                                                  \
    return o;                                                    \
  }
GQ_DEFAULTS(gate_gelu, (o.constrain = GQ_LEFT_OUT, o.clamp_value = 128, o.activation = GQ_GELU_TANH))
GQ_DEFAULTS(dual_axis, (o.activate_left = true, o.dst_type = GQ_E5M2))
GQ_DEFAULTS(glu, (o.alpha = 1, o.limit = INFINITY))
GQ_DEFAULTS(mx, (o.fmt = GQ_E4M3, o.scale_rule = GQ_LEFT_OUT))
GQ_DEFAULTS(glu_quant, o.fmt = GQ_INT8)
#undef GQ_DEFAULTS

/* ---- Operators ---- */

typedef struct gq_mx_outputs {
  gq_tensor row_data;        /* y1 */
  gq_tensor row_scales;      /* mx_scale1 */
  gq_tensor col_data;        /* y2 */
  gq_tensor col_scales;      /* mx_scale2 */
  gq_tensor padded_ends;     /* the column side's group ends, in the gemm layout with groups */
  gq_tensor row_weight_grad; /* from the backward call with a row_weight */
  gq_tensor row_amax;        /* these four are NVFP4's */
  gq_tensor row_global_scale;
  gq_tensor col_amax;
  gq_tensor col_global_scale;
} gq_mx_outputs;

GQ_API gq_status gq_gate_gelu_quant_outputs(const gq_tensor* x, const gq_tensor* scale,
                                            const gq_gate_gelu_options* options, gq_tensor* out);
GQ_API gq_status gq_gate_gelu_quant(const gq_tensor* x, const gq_tensor* scale,
                                    const gq_gate_gelu_options* options, const gq_tensor* out,
                                    const gq_context* context);

/* group_index may be null. */
GQ_API gq_status gq_swiglu_mx_quant_with_dual_axis_outputs(const gq_tensor* x, const gq_tensor* group_index,
                                                           const gq_dual_axis_options* options,
                                                           gq_mx_outputs* out);
/* Makes the call's checks ahead of time, except those of the values in group_index. */
GQ_API gq_status gq_swiglu_mx_quant_with_dual_axis_check(const gq_tensor* x, const gq_tensor* group_index,
                                                         const gq_dual_axis_options* options,
                                                         const gq_mx_outputs* out);
GQ_API gq_status gq_swiglu_mx_quant_with_dual_axis(const gq_tensor* x, const gq_tensor* group_index,
                                                   const gq_dual_axis_options* options,
                                                   const gq_mx_outputs* out, const gq_context* context);

GQ_API gq_status gq_mx_quant_outputs(const gq_tensor* v, const gq_mx_options* mx, gq_mx_outputs* out);
GQ_API gq_status gq_mx_quant(const gq_tensor* v, const gq_mx_options* mx, const gq_mx_outputs* out,
                             const gq_context* context);

GQ_API gq_status gq_glu_mx_quant_outputs(const gq_tensor* x, const gq_glu_options* glu,
                                         const gq_mx_options* mx, gq_mx_outputs* out);
GQ_API gq_status gq_glu_mx_quant(const gq_tensor* x, const gq_glu_options* glu, const gq_mx_options* mx,
                                 const gq_mx_outputs* out, const gq_context* context);

GQ_API gq_status gq_glu_backward_mx_quant_outputs(const gq_tensor* grad, const gq_tensor* x,
                                                  const gq_glu_options* glu, const gq_mx_options* mx,
                                                  gq_mx_outputs* out);
GQ_API gq_status gq_glu_backward_mx_quant(const gq_tensor* grad, const gq_tensor* x,
                                          const gq_glu_options* glu, const gq_mx_options* mx,
                                          const gq_mx_outputs* out, const gq_context* context);

GQ_API gq_status gq_glu_quant_outputs(const gq_tensor* x, const gq_glu_options* glu,
                                      const gq_glu_quant_options* options, gq_tensor* data,
                                      gq_tensor* scales);
GQ_API gq_status gq_glu_quant(const gq_tensor* x, const gq_glu_options* glu,
                              const gq_glu_quant_options* options, const gq_tensor* data,
                              const gq_tensor* scales, const gq_context* context);

/* gq_glu_quant with no activation. */
GQ_API gq_status gq_quant_outputs(const gq_tensor* v, const gq_glu_quant_options* options, gq_tensor* data,
                                  gq_tensor* scales);
GQ_API gq_status gq_quant(const gq_tensor* v, const gq_glu_quant_options* options, const gq_tensor* data,
                          const gq_tensor* scales, const gq_context* context);

/* One side of gq_mx_quant, which `axes` names, dequantized to v's dtype and shape. The values are that side's
 * data, and it has no block scales. */
GQ_API gq_status gq_fake_quant_outputs(const gq_tensor* v, const gq_mx_options* mx, gq_mx_outputs* out);
GQ_API gq_status gq_fake_quant(const gq_tensor* v, const gq_mx_options* mx, const gq_mx_outputs* out,
                               const gq_context* context);

/* Fills `out`, a float32, float16 or bfloat16 matrix of the shape that was quantized, from one side.
 * `mx` is what it was quantized with (the unpadded group_ends too), with `axes` naming the side. */
GQ_API gq_status gq_mx_dequantize(const gq_tensor* data, const gq_tensor* scales, const gq_mx_options* mx,
                                  const gq_tensor* out, const gq_context* context);

#ifdef __cplusplus
}
#endif

#endif /* GATEQUANT_GATEQUANT_H_ */
