#include "tester/tester.h"

#include <algorithm>
#include <functional>
#include <list>

#include "ops/mx_call.h"
#include "ops/row_calls.h"
#include "reference/backend.h"

namespace gatequant::test {
namespace {

constexpr uint8_t kPoison = 0xA5;

// A tensor's memory, and where the target sees it.
struct Placed {
  Placed(const char* tensor_name, const gq_tensor& view, Guard guard)
      : name(tensor_name), buffer(extent_bytes(view), guard), tensor(view) {
    std::ranges::fill(buffer.pages(), kPoison);
    tensor.data = buffer.bytes().data();
  }

  const char* name;
  GuardedBuffer buffer;
  gq_tensor tensor;
};

// One case, run on one target.
class Run {
 public:
  Run(const Case& c, const Target& target) : case_(c), target_(target) {
    switch (c.call) {
      case Call::kGateGelu: gate_gelu(); break;
      case Call::kGluQuant: glu_quant(); break;
      case Call::kDequantize: dequantize(); break;
      default: mx();
    }
  }

  const std::list<Placed>& tensors() const { return tensors_; }
  Failure failure() const { return failure_; }

 private:
  using Fill = std::function<void(const Placed&)>;

  const gq_tensor* place(const char* name, gq_tensor view, const Fill& fill = nullptr) {
    if (view.rank == 0) return &none_;
    Placed& placed = tensors_.emplace_back(name, view, case_.guard);
    if (fill) fill(placed);
    if (target_.memory != nullptr) {
      placed.tensor.data = target_.memory->upload(placed.buffer.bytes());
      placed.tensor.device = {GQ_CUDA, 0};
    }
    return &placed.tensor;
  }

  gq_tensor spaced(gq_tensor view, bool column_major = false) const {
    view.strides[column_major ? 1 : 0] += case_.extra_pitch;
    return view;
  }

  const gq_tensor* values(const char* name, bool gated) {
    const uint64_t seed = case_.seed + tensors_.size();
    return place(name, spaced(gq_matrix(nullptr, case_.dtype, case_.rows, (gated ? 2 : 1) * case_.cols)),
                 [&](const Placed& placed) { fill_values(case_, placed.tensor, gated, seed); });
  }

  const gq_tensor* factors(const char* name, int64_t length) {
    return place(name, gq_vector(nullptr, GQ_FLOAT32, length), [&](const Placed& placed) {
      fill_factors(case_.data, {static_cast<float*>(placed.tensor.data), static_cast<size_t>(length)},
                   case_.seed);
    });
  }

  gq_glu_options glu_options() {
    gq_glu_options glu = case_.glu;
    if (case_.row_weight) glu.row_weight = factors("row_weight", case_.rows);
    return glu;
  }

  gq_mx_options mx_options() {
    gq_mx_options mx = case_.mx;
    const std::vector<int64_t>& ends = case_.group_ends;
    if (ends.empty()) return mx;
    mx.group_ends =
        place("group_ends", gq_vector(nullptr, case_.ends_dtype, std::ssize(ends)), [&](const Placed& p) {
          if (case_.ends_dtype == GQ_INT64) std::ranges::copy(ends, static_cast<int64_t*>(p.tensor.data));
          if (case_.ends_dtype == GQ_INT32) std::ranges::copy(ends, static_cast<int32_t*>(p.tensor.data));
        });
    return mx;
  }

  MxCall mx_call() {
    const gq_tensor* x = values("x", case_.call != Call::kMx);
    const gq_mx_options mx = mx_options();
    if (case_.call == Call::kMx) return MxCall::identity(x, mx);
    const gq_glu_options glu = glu_options();
    if (case_.call == Call::kGluMx) return MxCall::glu(x, glu, mx);
    return MxCall::glu_backward(values("grad", false), x, glu, mx);
  }

  void mx() {
    MxCall call = mx_call();
    gq_mx_outputs out;
    call.describe(&out);
    out = {*place("row_data", spaced(out.row_data)),
           *place("row_scales", out.row_scales),
           *place("col_data", spaced(out.col_data, case_.mx.layout == GQ_LAYOUT_GEMM)),
           *place("col_scales", out.col_scales),
           *place("padded_ends", out.padded_ends),
           *place("row_weight_grad", out.row_weight_grad)};
    execute(call.plan(&out));
  }

  void gate_gelu() {
    const gq_tensor* x = values("x", true);
    GateGeluCall call(x, factors("scale", case_.cols), case_.gate_gelu);
    gq_tensor out;
    call.describe(&out);
    execute(call.plan(place("out", spaced(out))));
  }

  void glu_quant() {
    const gq_tensor* x = values("x", true);
    gq_glu_quant_options options = case_.glu_quant;
    if (case_.smooth) options.smooth = factors("smooth", case_.cols);
    GluQuantCall call(x, glu_options(), options);
    gq_tensor data;
    gq_tensor scales;
    call.describe(&data, &scales);
    const gq_tensor* placed_data = place("data", spaced(data));
    execute(call.plan(placed_data, place("scales", scales)));
  }

  // Of random bytes: every code under every scale.
  void dequantize() {
    const gq_tensor* out = place("out", spaced(gq_matrix(nullptr, case_.dtype, case_.rows, case_.cols)));
    const gq_mx_options mx = mx_options();
    gq_mx_outputs sides;
    MxCall::identity(out, mx).describe(&sides);
    const bool by_row = mx.axes == GQ_AXES_ROW;
    const Fill noise = [&](const Placed& placed) {
      fill_bytes(placed.buffer.bytes(), case_.seed + tensors_.size());
    };
    const gq_tensor* data = place(
        "data", by_row ? spaced(sides.row_data) : spaced(sides.col_data, mx.layout == GQ_LAYOUT_GEMM), noise);
    execute(
        plan_dequantize(data, place("scales", by_row ? sides.row_scales : sides.col_scales, noise), mx, out));
  }

  template <class Plan>
  void execute(const Plan& plan) {
    failure_ = target_.backend->run(plan, {{case_.max_workers, nullptr, nullptr, nullptr}, 0});
    if (target_.memory == nullptr) return;
    for (const Placed& placed : tensors_) target_.memory->download(placed.tensor.data, placed.buffer.bytes());
    target_.memory->release_all();
  }

  const Case& case_;
  const Target& target_;
  std::list<Placed> tensors_;
  gq_tensor none_{};
  Failure failure_ = nullptr;
};

}  // namespace

testing::AssertionResult matches_reference(const Case& c) {
  const Target definition{"reference", &reference::backend()};
  const Run expected(c, definition);
  for (const Target& target : targets()) {
    const Run actual(c, target);
    if (actual.failure() != nullptr) return testing::AssertionFailure() << actual.failure() << " for " << c;
    auto want = expected.tensors().begin();
    for (const Placed& got : actual.tensors()) {
      const std::span<uint8_t> pages = got.buffer.pages();
      const auto [wrong, right] = std::ranges::mismatch(pages, (want++)->buffer.pages());
      if (wrong == pages.end()) continue;
      return testing::AssertionFailure()
             << target.name << ": byte " << &*wrong - got.buffer.bytes().data() << " of " << got.name << ' '
             << ShapeOf{&got.tensor} << " is " << +*wrong << ", not " << +*right << ", for " << c;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace gatequant::test
