// A libFuzzer target. It draws a valid call, may spoil it, and gives it to the C interface, which must
// either refuse it and write nothing, or write what the reference does.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cpu/isa.h"
#include "reference/backend.h"
#include "stress/plans.h"

namespace gatequant::test {
namespace {

constexpr int64_t kMaxValues = 100'000;  // enough for several workers
constexpr int64_t kMaxBytes = 2 << 20;

// Gives zeros once it runs out.
class Input {
 public:
  explicit Input(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  template <class T>
  T raw() {
    std::array<uint8_t, sizeof(T)> value{};
    const size_t count = std::min(sizeof(T), bytes_.size());
    std::copy_n(bytes_.begin(), count, value.begin());
    bytes_ = bytes_.subspan(count);
    return std::bit_cast<T>(value);
  }
  int32_t below(int32_t count) { return raw<uint8_t>() % count; }
  bool one_in(int32_t count) { return below(count) == count - 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int32_t>(choices.size()))];
  }
  template <class Enum>
  int32_t any() {
    return static_cast<int32_t>(kChoices<Enum>[below(kChoices<Enum>.size())].value);
  }
  // Mostly small, for speed.
  int64_t size(int32_t most) {
    const int64_t limit = one_in(16) ? most : pick({8, 8, 40, 40, 140, 300});
    return raw<uint16_t>() % limit;
  }
  int64_t near(int64_t value) {
    if (one_in(2)) return static_cast<int64_t>(static_cast<uint64_t>(value) + raw<int8_t>());
    const uint64_t power = uint64_t{1} << below(64);
    return static_cast<int64_t>(power + pick({0, -1, 1}));
  }
  bool empty() const { return bytes_.empty(); }

 private:
  std::span<const uint8_t> bytes_;
};

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected %s; the latest error was: %s\n", what, gq_last_error());
  std::abort();
}

// Each option is kept if the library takes it with those before it.
void draw_scheme(ApiCall& c, Input& in) {
  c.mx.fmt = in.one_in(3) ? GQ_NVFP4 : in.any<Format>();
  c.mx.axes = in.any<Axes>();
  const auto try_out = [&](auto gq_mx_options::* field, auto value) {
    ApiCall trial = c;
    trial.mx.*field = value;
    describe_inputs(trial, 0, 0, 0);
    if (trial.query() == GQ_OK) c.mx = trial.mx;
  };
  try_out(&gq_mx_options::layout, in.any<Layout>());
  try_out(&gq_mx_options::rounding, in.any<Rounding>());
  try_out(&gq_mx_options::scale_rule, in.one_in(3) ? GQ_LEFT_OUT : in.any<ScaleRule>());
  try_out(&gq_mx_options::hadamard, in.one_in(3));
  try_out(&gq_mx_options::square, in.one_in(4));
  try_out(&gq_mx_options::amax_scope, in.any<AmaxScope>());
  c.mx.first_row = in.size(1000);
  c.mx.first_col = in.size(1000);
}

ApiCall draw_call(Input& in) {
  ApiCall c{kOps[in.below(kOps.size())]};
  c.x.dtype = in.pick({GQ_BFLOAT16, GQ_FLOAT16, c.op == Op::kDualAxis ? GQ_BFLOAT16 : GQ_FLOAT32});
  c.dual_axis.dst_type = in.any<DstType>();
  const bool fp4 = traits(static_cast<Element>(c.dual_axis.dst_type)).bits == 4;
  c.dual_axis.round_mode = fp4 ? in.pick({GQ_ROUND_RINT, GQ_ROUND_FLOOR, GQ_ROUND_AWAY}) : 0;
  c.dual_axis.activate_left = in.one_in(2);
  c.dual_axis.scale_alg = fp4 ? 0 : in.below(2);
  draw_scheme(c, in);
  c.mx.allow_unused_rows = in.one_in(2);
  c.glu.activation = in.any<Activation>();
  c.glu.gate = in.any<GateSide>();
  c.glu.limit = in.pick({INFINITY, INFINITY, 7.0F, 0.0F});
  c.glu.up_bias = in.pick({0.0F, 1.0F});
  if (c.glu.activation == GQ_SILU) c.glu.alpha = in.pick({1.0F, 1.702F, 0x1p-64F, 0x1p64F});
  c.gate_gelu.constrain = in.below(2);
  c.gate_gelu.clamp_value = in.pick({128.0F, 0.3F, 0.0F});
  c.gate_gelu.activation = in.pick({GQ_GELU_TANH, GQ_GELU});
  c.glu_quant.fmt = in.pick({GQ_INT8, GQ_E4M3});
  c.glu_quant.block = in.pick({0, 128});

  const int64_t rows = in.size(1500);
  const int64_t cols = std::min(in.size(40'000), kMaxValues / std::max<int64_t>(rows, 1));
  const Element element = c.op == Op::kDualAxis ? static_cast<Element>(c.dual_axis.dst_type)
                                                : scheme_of(static_cast<Format>(c.mx.fmt)).element;
  describe_inputs(c, rows, cols - cols % codes_per_pack(element), in.one_in(2) ? in.below(64) : 0);
  if (c.mx.fmt == GQ_NVFP4 && !c.mx.hadamard && in.one_in(3)) {
    c.amax =
        gq_vector(nullptr, GQ_FLOAT32,
                  c.mx.amax_scope == GQ_AMAX_ROW                                           ? rows
                  : c.ends.rank != 0 && (c.mx.amax_scope == GQ_AMAX_GROUP || in.one_in(2)) ? c.ends.shape[0]
                                                                                           : 1);
  }
  if (in.one_in(2)) c.ends.dtype = GQ_INT32;
  if (!in.one_in(2)) c.row_weight = {};
  if (c.op != Op::kGateGelu && !in.one_in(2)) c.factors = {};
  const bool gated =
      c.op != Op::kMx && c.op != Op::kQuant && c.op != Op::kFakeQuant && c.op != Op::kDequantize;
  if (gated && c.glu.gate == GQ_GATE_LEFT && c.dual_axis.activate_left) split_into_pair(c);
  return c;
}

// Valid for any matrix.
void widen_pitches(ApiCall& c, Input& in) {
  for (gq_tensor* matrix : {&c.x, &c.up, &c.grad, &c.out.row_data, &c.out.col_data}) {
    const bool col_side = matrix == &c.out.col_data ||
                          (matrix == &c.out.row_data && c.op == Op::kDequantize && c.mx.axes == GQ_AXES_COL);
    const bool column_major = col_side && c.op != Op::kDualAxis && c.mx.layout == GQ_LAYOUT_GEMM;
    matrix->strides[column_major ? 1 : 0] += in.pick({0, 0, 1, 3});
  }
}

void spoil(ApiCall& c, Input& in) {
  gq_tensor& t = *c.tensors()[in.below(ApiCall::kTensors)];
  const int32_t dim = in.below(GQ_MAX_RANK);
  switch (in.below(6)) {
    case 0: t.shape[dim] = in.one_in(4) ? 0 : in.near(t.shape[dim]); break;
    case 1: t.strides[dim] = in.one_in(4) ? 0 : in.near(t.strides[dim]); break;
    case 2: {
      int32_t& field =
          *in.pick({&t.rank, &t.dtype, &t.device.type, &t.device.index, &c.glu.activation, &c.glu.gate,
                    &c.mx.fmt, &c.mx.axes, &c.mx.scale_rule, &c.mx.rounding, &c.mx.layout, &c.mx.amax_scope,
                    &c.dual_axis.round_mode, &c.gate_gelu.activation, &c.glu_quant.fmt});
      field = static_cast<int32_t>(in.near(field));
      break;
    }
    case 3: {
      int64_t& field = *in.pick({&c.dual_axis.scale_alg, &c.dual_axis.dst_type, &c.glu_quant.block,
                                 &c.mx.first_row, &c.mx.first_col});
      field = in.near(field);
      break;
    }
    case 4:
      *in.pick({&c.glu.alpha, &c.glu.limit, &c.glu.up_bias, &c.gate_gelu.clamp_value}) = in.raw<float>();
      break;
    default: c.dual_axis.max_dtype_value = in.raw<double>();
  }
}

// Each tensor gets exactly the memory that its view claims, or null if it claims too much.
Snapshot allocate(ApiCall& c, Input& in) {
  Snapshot memory;
  const uint64_t seed = in.raw<uint8_t>();
  for (gq_tensor* t : c.tensors()) {
    const int64_t bytes = gq_tensor_bytes(t);
    std::vector<uint8_t>& buffer = memory.emplace_back(bytes > 0 && bytes <= kMaxBytes ? bytes : 0, kPoison);
    t->data = buffer.data();
    if (!c.writes(t) && !buffer.empty()) fill_randomly(buffer, t->dtype, seed + memory.size());
  }
  return memory;
}

void fill_ends(const ApiCall& c, std::span<uint8_t> bytes, Input& in, bool spoiled) {
  const size_t size = c.ends.dtype == GQ_INT32 ? 4 : 8;
  const int64_t rows = std::max<int64_t>(c.x.shape[0], 0);
  const bool cover = c.op == Op::kDualAxis || !c.mx.allow_unused_rows || in.one_in(3);
  int64_t end = 0;
  for (size_t at = 0; at + size <= bytes.size(); at += size) {
    end = cover && at + size == bytes.size() ? rows : end + std::min<int64_t>(rows - end, in.raw<uint8_t>());
    const int64_t stored = spoiled && in.one_in(32) ? in.near(end) : end;
    std::memcpy(&bytes[at], &stored, size);
  }
}

void spoil_address(ApiCall& c, Snapshot& memory, Input& in) {
  const int32_t which = in.below(ApiCall::kTensors);
  std::vector<uint8_t>& other = memory[in.below(ApiCall::kTensors)];
  const size_t offset = in.raw<uint8_t>();
  const bool fits = !memory[which].empty() && offset + memory[which].size() <= other.size();
  c.tensors()[which]->data = fits ? other.data() + offset : nullptr;
}

void run_backward(void* /*user_data*/, int32_t count, gq_task task, void* task_data) {
  while (count > 0) task(task_data, --count);
}

// Counts how the calls ended, to show that both halves of the target get their share.
struct Tally {
  int64_t refused = 0;
  int64_t compared = 0;
  ~Tally() { std::fprintf(stderr, "refused: %ld, equal to the reference: %ld\n", refused, compared); }
} tally;

void fuzz(Input in) {
  const int32_t faults = in.pick({0, 0, 1, 1, 1, 2, 3});
  const int32_t early = in.below(faults + 1);
  const gq_context context{in.pick({0, 1, 3, INT32_MAX}), in.one_in(2) ? run_backward : nullptr, nullptr,
                           nullptr};
  const auto isas = cpu::supported_isas();
  const Backend& other_isa = *isas[in.below(std::max<int32_t>(std::ssize(isas) - 1, 1))].backend;
  ApiCall c = draw_call(in);
  for (int32_t i = 0; i < early; ++i) spoil(c, in);
  expect(c.query() == GQ_OK || early > 0, "a valid query to succeed");
  if (early == 0) widen_pitches(c, in);
  for (int32_t i = early; i < faults; ++i) spoil(c, in);

  Snapshot memory = allocate(c, in);
  const bool too_large =
      std::ranges::any_of(c.tensors(), [](auto* t) { return gq_tensor_bytes(t) > kMaxBytes; });
  const bool stray = in.one_in(8);
  if (stray) spoil_address(c, memory, in);
  fill_ends(c, memory[4], in, faults > 0);
  // The rest plants bytes among the inputs' values, which is where NaNs and huge values come from.
  while (!in.empty()) {
    std::vector<uint8_t>& buffer = memory[in.pick({0, 0, 0, 1, 2, 3, 6, 12})];
    const size_t at = in.raw<uint16_t>();
    const auto bytes = in.raw<std::array<uint8_t, 2>>();
    if (buffer.size() >= 2) std::ranges::copy(bytes, &buffer[at % (buffer.size() / 2) * 2]);
  }

  const Snapshot before = memory;
  const gq_status status = c.run(&context);
  if (status != GQ_OK) {
    expect(faults > 0 || stray || too_large, "a valid call to succeed");
    expect(status == GQ_BAD_VALUE || status == GQ_BAD_DTYPE || status == GQ_DEVICE_ERROR, "a refusal");
    expect(std::strstr(gq_last_error(), ", but ") != nullptr, "a message with a rule");
    expect(memory == before, "a refused call to write nothing");
    ++tally.refused;
    return;
  }
  const Snapshot result = memory;
  for (const Backend* backend : {&reference::backend(), &other_isa}) {
    for (size_t i = 0; i < memory.size(); ++i) std::ranges::copy(before[i], memory[i].begin());
    run_on(*backend, c, context);
    expect(memory == result,
           backend == &other_isa ? "every instruction set's bytes" : "the reference's bytes");
  }
  ++tally.compared;
}

}  // namespace
}  // namespace gatequant::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gatequant::test::fuzz(gatequant::test::Input({data, size}));
  return 0;
}
