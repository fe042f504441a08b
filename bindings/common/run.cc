// One call from a host: turns its arrays into tensors, provides the outputs, and runs the plan.
#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "common/operators.h"
#include "cpu/float_mode.h"
#include "ops/backends.h"
#include "ops/call.h"

namespace gatequant::bindings {
namespace {

bool is_aligned(const Array& array) {
  auto bits = reinterpret_cast<intptr_t>(array.data);
  for (size_t dim = 0; dim < array.shape.size(); ++dim) {
    if (array.shape[dim] > 1) bits |= array.stride_bytes(dim);
  }
  return (bits & (array.item_bytes - 1)) == 0;
}

// Whether a single stride steps through dimensions [first, end). If so, it is left in `stride`.
bool fold(const Array& array, size_t first, size_t end, int64_t& size, int64_t& stride) {
  bool folds = true;
  size = stride = 1;
  for (size_t dim = end; dim-- > first; size *= array.shape[dim]) {
    if (array.shape[dim] == 1) continue;
    const int64_t step = array.stride_bytes(dim) / array.item_bytes;
    if (size == 1) stride = step;
    folds = folds && step >= 0 && step == stride * size;
  }
  return folds;
}

// A rank beyond GQ_MAX_RANK is kept, for the library to refuse.
gq_tensor as_it_is(const Array& array) {
  gq_tensor tensor{array.data, array.dtype, array.device, static_cast<int32_t>(array.shape.size()), {}, {}};
  for (size_t dim = 0; dim < std::min<size_t>(array.shape.size(), GQ_MAX_RANK); ++dim) {
    tensor.shape[dim] = array.shape[dim];
    tensor.strides[dim] = array.stride_bytes(dim) / array.item_bytes;
  }
  return tensor;
}

// Gives `tensor` the shape that the kind asks for, and returns whether the array can be read in place.
bool view_as(Kind kind, const Array& array, gq_tensor& tensor) {
  tensor = as_it_is(array);
  const size_t rank = array.shape.size();
  const size_t inner = kind >= Kind::kRows && rank > 0 ? rank - 1 : 0;  // the first of the dense dimensions
  int64_t rows = 0, pitch = 0, cols = 0, step = 0;  // NOLINT(readability-isolate-declaration)
  const bool rows_fold = fold(array, 0, inner, rows, pitch);
  const bool dense = fold(array, inner, rank, cols, step) && step == 1;
  if (kind == Kind::kFlat) tensor = {array.data, array.dtype, array.device, 1, {cols}, {1}};
  if (kind == Kind::kFoldedRows && rank > 0)
    tensor = {array.data, array.dtype, array.device, 2, {rows, cols}, {pitch, 1}};
  return rows == 0 || cols == 0 || (rows_fold && dense && is_aligned(array));
}

std::string listed(std::span<const int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// Large fresh memory is otherwise faulted in 4 KiB at a time, which takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] const gq_tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto bytes = static_cast<uintptr_t>(extent_bytes(fresh));
  if (fresh.device.type != GQ_CPU || bytes < 2 * kHugePage) return;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(fresh.data) % kHugePage;
  madvise(static_cast<char*>(fresh.data) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// One of the caller's arrays, and the tensor that the library sees.
struct Operand {
  const char* name;
  Array array;
  Kind kind = Kind::kDense;
  bool copied = false;
  gq_tensor tensor{};
  std::array<int64_t, 4> transposed{};  // the shape and strides of `array`, if it is to be column-major
};

class HostCall {
 public:
  HostCall(const Operator& op, Host& host, std::span<const Value> arguments, Out out)
      : host_(host), out_(out) {
    const auto arrays = std::ranges::count_if(
        arguments, [](const Value& value) { return std::holds_alternative<Array>(value); });
    operands_.reserve(static_cast<size_t>(arrays) + (out ? out->size() : 0));  // so that no tensor moves
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Field& field = op.fields[i];
      const Array* array = std::get_if<Array>(&arguments[i]);
      field.set(options_, arguments[i],
                array != nullptr ? &operands_.emplace_back(field.name, *array, field.kind).tensor : nullptr);
    }
    request_ = op.preset(options_);
  }

  void run() {
    try {
      options_.data != nullptr ? dequantize() : quantize();
    } catch (const DtypeError& error) {
      const auto operand = std::ranges::find(operands_, error.argument, &Operand::name);
      if (operand == operands_.end() || operand->tensor.dtype > 0) throw;
      throw DtypeError(error.argument, host_.dtype_name(operand->array), error.allowed);
    }
  }

 private:
  void quantize() {
    for (Operand& operand : operands_) read(operand);
    Call call(request_);
    std::array<gq_tensor, kChoices<Role>.size()> fresh;
    ByRole<const gq_tensor*> outputs;
    for (const auto& [role, word, field] : kChoices<Role>) {
      gq_tensor& tensor = fresh[static_cast<size_t>(role)] = call.describe(role);
      if (tensor.rank == 0) continue;
      // fake_quant's one result is its values.
      const bool is_result = !request_.as_values || role == Role::kRowData || role == Role::kColData;
      if (!is_result) allocate(tensor, false);
      outputs[role] = is_result ? provide(request_.names->output(role), tensor) : &tensor;
    }
    const gq_context context = begin_work(call.device());
    gatequant::run(call.plan(outputs), call.device(), &context);
  }

  void dequantize() {
    Operand& data = operands_[0];
    Operand& scales = operands_[1];
    const SideLayout side = side_layout(request_, request_.axes == Axes::kRow ? Axis::kRow : Axis::kCol);
    read(data, side.column_major);
    read(scales, scales_shape<int64_t>(request_.scheme, side, 0, 0, std::nullopt).column_major);
    for (Operand& operand : std::span(operands_).subspan(2)) read(operand);
    if (data.tensor.dtype == kUint8) data.tensor.dtype = static_cast<gq_dtype>(request_.scheme.element);
    if (scales.tensor.dtype == kUint8 && element_bytes(scale_dtype(request_.scheme.scale)) == 1) {
      scales.tensor.dtype = scale_dtype(request_.scheme.scale);
    }

    gq_tensor& values = options_.values;
    gq_tensor wanted = describe({values.dtype, 2, {values.shape[0], values.shape[1]}}, data.array.device);
    require(extent_bytes(wanted) >= 0, "shape", " is ", ShapeOf{&wanted}, ", but must be a matrix's");
    values = *provide("out", wanted);
    // The library takes the size and dtype from `out`, and padded data could pass for another size.
    Arguments().add("out", &values, {wanted.dtype, 2, {wanted.shape[0], wanted.shape[1]}}, Pitch::kFree,
                    true);
    const gq_context context = begin_work(wanted.device);
    gatequant::run(Call::plan_dequantize(request_, &data.tensor, &scales.tensor), wanted.device, &context);
  }

  void read(Operand& operand, bool column_major) {
    Array& matrix = operand.array;
    if (!column_major || matrix.shape.size() != 2) return read(operand);
    operand.transposed = {matrix.shape[1], matrix.shape[0], matrix.strides[1], matrix.strides[0]};
    matrix.shape = {operand.transposed.data(), 2};
    matrix.strides = &operand.transposed[2];
    read(operand);
    std::swap(operand.tensor.shape[0], operand.tensor.shape[1]);
    std::swap(operand.tensor.strides[0], operand.tensor.strides[1]);
  }

  // A copy is only allocated here. It is filled when the work begins.
  void read(Operand& operand) {
    match_leading_dimensions(operand);
    gq_tensor& tensor = operand.tensor;
    const bool in_place = view_as(operand.kind, operand.array, tensor);
    if (in_place || tensor.dtype == kForeign || operand.array.shape.empty() || tensor.rank > GQ_MAX_RANK)
      return;
    tensor = describe({tensor.dtype, tensor.rank, std::to_array(tensor.shape)}, tensor.device);
    require(extent_bytes(tensor) >= 0, operand.name, " has shape ", ShapeOf{&tensor},
            ", but may have 2^50 elements at most");
    allocate(tensor, false);
    operand.copied = true;
  }

  // Folding would hide a swap of batch and sequence between two arguments.
  void match_leading_dimensions(const Operand& operand) {
    const std::span<const int64_t> shape = operand.array.shape;
    const size_t others = operand.kind == Kind::kFlat ? 0 : 1;
    if ((operand.kind != Kind::kFlat && operand.kind != Kind::kFoldedRows) || shape.size() < others + 2)
      return;
    std::vector<int64_t> leading(shape.begin(), shape.end() - static_cast<ptrdiff_t>(others));
    std::erase(leading, 1);
    if (leading.size() < 2) return;
    if (leading_owner_ == nullptr) {
      leading_ = std::move(leading);
      leading_owner_ = operand.name;
    } else if (leading != leading_) {
      fail(GQ_BAD_VALUE, operand.name, " has leading dimensions ", listed(leading), ", but ", leading_owner_,
           " has ", listed(leading_), ": they must be the same, or folded into one");
    }
  }

  void allocate(gq_tensor& described, bool is_result, std::span<const int64_t> unfolded = {}) {
    described.data = host_.allocate(described, is_result, unfolded);
    prefer_huge_pages(described);
  }

  // The next output: the caller's, or else new. begin_work() refuses an `out` that is too short.
  const gq_tensor* provide(const char* name, gq_tensor& described) {
    const size_t index = outputs_++;
    const auto unfolded = request_.as_values ? operands_[0].array.shape : std::span<const int64_t>();
    if (!out_) allocate(described, true, unfolded);
    if (!out_ || index >= out_->size()) return &described;
    const Array& array = (*out_)[index];
    require(array.dtype == kForeign || is_aligned(array), "out", '[', index,
            "] is misaligned, but its address and ", "strides must be multiples of ", array.item_bytes,
            " bytes");
    gq_tensor& tensor = operands_.emplace_back(name, array).tensor = as_it_is(array);
    if (!unfolded.empty()) {
      require(std::ranges::equal(array.shape, unfolded), "out", " has shape ", listed(array.shape),
              ", but must have shape ", listed(unfolded));
      require(view_as(Kind::kFoldedRows, array, tensor), "out",
              " has strides that do not make it rows of a matrix");
    }
    const Choice<Element>* element = find_choice<Element>(described.dtype);
    if (tensor.dtype == kUint8 && element != nullptr && traits(element->value).bits < 8)
      tensor.dtype = described.dtype;
    return &tensor;
  }

  gq_context begin_work(gq_device device) {
    if (out_)
      require(out_->size() == outputs_, "out", " holds ", out_->size(), " arrays, but this call makes ",
              outputs_);
    const gq_context context = host_.begin_work(device);
    for (const Operand& operand : operands_) {
      if (operand.copied) host_.copy(operand.array, operand.tensor.data, context);
    }
    return context;
  }

  Host& host_;
  Out out_;
  Options options_;
  Request request_{};
  Arena arena_;
  std::pmr::vector<Operand> operands_{&arena_};
  size_t outputs_ = 0;
  // Of the first argument that has several, without those of size 1.
  std::vector<int64_t> leading_;
  const char* leading_owner_ = nullptr;
};

}  // namespace

void Operator::run(Host& host, std::span<const Value> arguments, Out out) const {
  const cpu::IeeeFloatMode float_mode;
  HostCall(*this, host, arguments, out).run();
}

}  // namespace gatequant::bindings
