/* Every choice that a call takes, each listed once. The C constants, the C++ enums, the library's checks and
 * dispatch, Python's words and the tests' draws are all made from these lists.
 *
 * A row is X(C name, number, C++ name, word). */
#ifndef GATEQUANT_CHOICES_H_
#define GATEQUANT_CHOICES_H_

/* What values are read from, and dequantized to. */
#define GQ_VALUE_DTYPES(X)                 \
  X(GQ_FLOAT16, 2, kFloat16, "float16")    \
  X(GQ_BFLOAT16, 3, kBfloat16, "bfloat16") \
  X(GQ_FLOAT32, 1, kFloat32, "float32")

/* These carry Ascend's dst_type numbers. An element of an FP4 tensor is one byte, which holds two values. */
#define GQ_ASCEND_ELEMENTS(X)   \
  X(GQ_E5M2, 35, kE5M2, "e5m2") \
  X(GQ_E4M3, 36, kE4M3, "e4m3") \
  X(GQ_E2M1, 40, kE2M1, "e2m1") \
  X(GQ_E1M2, 41, kE1M2, "e1m2")

/* An element of an FP6 tensor is one byte too, and three of them hold four values. */
#define GQ_MX_ELEMENTS(X) GQ_ASCEND_ELEMENTS(X) X(GQ_E2M3, 8, kE2M3, "e2m3") X(GQ_E3M2, 9, kE3M2, "e3m2")

/* What values are quantized to. */
#define GQ_ELEMENTS(X) GQ_MX_ELEMENTS(X) X(GQ_INT8, 4, kInt8, "int8")

#define GQ_DTYPES(X)              \
  GQ_VALUE_DTYPES(X)              \
  GQ_ELEMENTS(X)                  \
  X(GQ_INT32, 5, kInt32, "int32") \
  X(GQ_INT64, 6, kInt64, "int64") \
  X(GQ_E8M0, 7, kE8M0, "e8m0")

/* These name a whole scheme, and are no tensor's dtype. */
#define GQ_SCHEMES(X) X(GQ_NVFP4, 64, kNvfp4, "nvfp4") X(GQ_FP8_BLOCK, 65, kFp8Block, "fp8_block")

/* What `fmt` takes in gq_mx_options. An element format stands for its MX scheme. */
#define GQ_FORMATS(X) GQ_MX_ELEMENTS(X) GQ_SCHEMES(X)

#define GQ_ACTIVATIONS(X)                    \
  X(GQ_SILU, 0, kSilu, "silu")               \
  X(GQ_GELU_TANH, 1, kGeluTanh, "gelu_tanh") \
  X(GQ_GELU, 2, kGelu, "gelu")               \
  X(GQ_RELU2, 3, kRelu2, "relu2")

#define GQ_GATES(X)                    \
  X(GQ_GATE_LEFT, 0, kLeft, "left")    \
  X(GQ_GATE_RIGHT, 1, kRight, "right") \
  X(GQ_GATE_INTERLEAVED, 2, kInterleaved, "interleaved")

#define GQ_AXES(X)                  \
  X(GQ_AXES_BOTH, 0, kBoth, "both") \
  X(GQ_AXES_ROW, 1, kRow, "row")    \
  X(GQ_AXES_COL, 2, kCol, "col")

#define GQ_SCALE_RULES(X)               \
  X(GQ_SCALE_RCEIL, 0, kRceil, "rceil") \
  X(GQ_SCALE_FLOOR, 1, kFloor, "floor") \
  X(GQ_SCALE_CEIL, 2, kCeil, "ceil")    \
  X(GQ_SCALE_EVEN, 3, kEven, "even")    \
  X(GQ_SCALE_SEARCH, 4, kSearch, "search")

#define GQ_ROUNDINGS(X)                 \
  X(GQ_ROUND_RINT, 0, kRint, "rint")    \
  X(GQ_ROUND_FLOOR, 1, kFloor, "floor") \
  X(GQ_ROUND_AWAY, 2, kAway, "round")   \
  X(GQ_ROUND_STOCHASTIC, 3, kStochastic, "stochastic")

#define GQ_LAYOUTS(X)                       \
  X(GQ_LAYOUT_PLAIN, 0, kPlain, "plain")    \
  X(GQ_LAYOUT_PAIRED, 1, kPaired, "paired") \
  X(GQ_LAYOUT_GEMM, 2, kGemm, "gemm")

/* What NVFP4's largest magnitude is taken over. */
#define GQ_AMAX_SCOPES(X) \
  X(GQ_AMAX_TENSOR, 0, kTensor, "tensor") X(GQ_AMAX_GROUP, 1, kGroup, "group") X(GQ_AMAX_ROW, 2, kRow, "row")

#define GQ_C_ENUMERATOR(c_name, number, cpp_name, word) c_name = (number),
#define GQ_CPP_ENUMERATOR(c_name, number, cpp_name, word) cpp_name = (number),

#endif /* GATEQUANT_CHOICES_H_ */
