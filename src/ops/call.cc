#include "ops/call.h"

#include <bit>

#include "ops/error.h"

namespace gatequant {
namespace {

constexpr std::array kValueDtypes = [] {
  std::array<gq_dtype, kChoices<Dtype>.size()> dtypes{};
  for (size_t i = 0; i < dtypes.size(); ++i) dtypes[i] = static_cast<gq_dtype>(kChoices<Dtype>[i].value);
  return dtypes;
}();
constexpr std::array<gq_dtype, 2> k16BitDtypes = {GQ_FLOAT16, GQ_BFLOAT16};
constexpr std::array<gq_dtype, 2> kIndexDtypes = {GQ_INT64, GQ_INT32};

// An empty matrix may have no address to count from.
InLines from_column(InLines lines, const gq_tensor& matrix, int64_t col) {
  if (matrix.shape[0] > 0 && matrix.shape[1] > 0 && lines.data != nullptr)
    lines.data += col * element_bytes(matrix.dtype);
  return lines;
}

Pitch pitch_of(Role role) {
  return role == Role::kRowData || role == Role::kColData ? Pitch::kFree : Pitch::kDense;
}

}  // namespace

Call::Call(const Request& request, bool writes_x) : names_(*request.names) {
  const auto dtypes = request.takes_float32 ? std::span<const gq_dtype>(kValueDtypes) : k16BitDtypes;
  const gq_tensor& x = arguments_.add_any(names_.x, request.x, 2, dtypes, writes_x);
  plan_.scheme = request.scheme;
  plan_.rows = x.shape[0];
  plan_.cols = result_cols(request, x.shape[1]);
  take_source(request, x);
  const int pack = request.as_values ? 1 : codes_per_pack(plan_.scheme.element);
  require((plan_.cols & (pack - 1)) == 0, names_.x, " gives ", plan_.cols, " columns to quantize, but ",
          plan_.scheme.scale == ScaleKind::kTwoLevel ? "nvfp4" : word_for(plan_.scheme.element),
          pack == 2 ? " packs two to a byte and needs an even number"
                    : " packs four to three bytes and needs a multiple of 4");
  take_groups(request);
  const auto groups = request.group_ends != nullptr ? std::optional(plan_.groups.count) : std::nullopt;
  InputSizes<int64_t> sizes{x.dtype, plan_.rows, x.shape[1], groups, std::nullopt};
  plan_.amax_scope = request.amax_scope;
  plan_.amax_count = amax_count(request.amax_scope, sizes);
  if (request.amax != nullptr) {
    plan_.given_amax = take_amaxes("amax", request.amax);
    sizes.given_amaxes = plan_.amax_count;
  }
  plan_.random = request.random;
  if (request.seed != nullptr) take_seed(*request.seed);

  shapes_ = output_shapes(request, sizes);
  if (shapes_[Role::kPaddedEnds].rank > 0) {
    const int64_t padded_rows = units_for_any_split(plan_.rows, groups, plan_.groups.padding.col_data) *
                                plan_.groups.padding.col_data;
    require(padded_rows <= INT32_MAX, names_.x, " pads to ", padded_rows,
            " rows, but the gemm layout's group ends are int32");
  }
  for (const Axis axis : {Axis::kRow, Axis::kCol}) {
    Side& side = axis == Axis::kRow ? plan_.row : plan_.col;
    static_cast<SideLayout&>(side) = side_layout(request, axis);
    side.wanted = wants(request.axes, axis);
    side.hadamard = request.hadamard && axis == Axis::kCol;
    side.as_values = request.as_values;
    if (side.wanted && plan_.scheme.scale == ScaleKind::kFloat) {
      const auto [down, across] = float_scale_counts(plan_.scheme, side, plan_.rows, plan_.cols, groups);
      side.scale_rows = down;
      side.scale_cols = across;
    }
  }
}

void Call::take_source(const Request& request, const gq_tensor& x) {
  Source& source = plan_.source = request.source;
  source.dtype = static_cast<Dtype>(x.dtype);
  source.pairs = source.kind == SourceKind::kGluBackward ? plan_.cols / 2 : plan_.cols;
  source.gate = lines_of<const uint8_t>(x);
  const auto half = [&](const char* name, const gq_tensor* tensor) {
    return lines_of<const uint8_t>(
        arguments_.add(name, tensor, {x.dtype, 2, {plan_.rows, source.pairs}}, Pitch::kFree, false));
  };
  if (request.up != nullptr) {
    source.up = half("up", request.up);
  } else if (source.kind != SourceKind::kMatrix) {
    require(x.shape[1] % 2 == 0, "x", " has shape ", ShapeOf{&x},
            ", but its last dimension must be even: half gate and half up");
    switch (source.gate_side) {
      case GateSide::kLeft: source.up = from_column(source.gate, x, source.pairs); break;
      case GateSide::kRight: source.gate = from_column(source.up = source.gate, x, source.pairs); break;
      case GateSide::kInterleaved: source.up = from_column(source.gate, x, 1); break;
    }
  }
  if (source.kind == SourceKind::kGluBackward) source.grad = half("grad", request.grad);
  source.row_weight = take_factors("row_weight", request.row_weight, plan_.rows);
  source.col_factors = take_factors(names_.col_factors, request.col_factors, plan_.cols);
}

const float* Call::take_factors(const char* name, const gq_tensor* factors, int64_t length) {
  if (factors == nullptr) return nullptr;
  return static_cast<const float*>(
      arguments_.add(name, factors, {GQ_FLOAT32, 1, {length}}, Pitch::kDense, false).data);
}

// Where the scope is left as the tensor, their number says whether there is one for each group.
const float* Call::take_amaxes(const char* name, const gq_tensor* amaxes) {
  if (plan_.amax_scope == AmaxScope::kTensor) {
    const bool one = amaxes->rank == 1 && amaxes->shape[0] == 1;
    plan_.amax_scope = one ? AmaxScope::kTensor : AmaxScope::kGroup;
    plan_.amax_count = one ? 1 : plan_.groups.count;
  }
  return take_factors(name, amaxes, plan_.amax_count);
}

void Call::take_seed(const gq_tensor& seed) {
  const Shape shape{GQ_INT64, 1, {1}};
  const bool on_cpu = seed.device.type == GQ_CPU;
  if (on_cpu && device().type != GQ_CPU) {
    Arguments alone;
    alone.add("seed", &seed, shape, Pitch::kDense, false);
    require(seed.data != nullptr, "seed", " has shape [1], but its data is null");
  } else {
    arguments_.add("seed", &seed, shape, Pitch::kDense, false);
  }
  (on_cpu ? seed_on_cpu_ : plan_.random.seed_on_device) = static_cast<const int64_t*>(seed.data);
}

void Call::take_groups(const Request& request) {
  Groups& groups =
      plan_.groups = {nullptr, 1, plan_.rows, group_padding(plan_.scheme), false, !request.allow_unused_rows};
  if (request.group_ends == nullptr) return;
  const gq_tensor& ends = arguments_.add_any(names_.group_ends, request.group_ends, 1, kIndexDtypes, false);
  require(ends.shape[0] > 0, names_.group_ends, " is empty, but must hold at least one group's end row");
  groups.ends = ends.data;
  groups.count = ends.shape[0];
  groups.wide = ends.dtype == GQ_INT64;
}

// Reads the ends, so it comes after Arguments::check_memory().
void Call::check_group_ends() const {
  const Groups& groups = plan_.groups;
  for (int64_t g = 0; device().type == GQ_CPU && g < groups.count; ++g) {
    if (groups.is_valid(g)) continue;
    const bool may_be_counts = groups.end(g) >= 0 && groups.end(g) < groups.rows;
    fail(GQ_BAD_VALUE, names_.group_ends, '[', g, "] is ", groups.end(g),
         ", but end rows must not be negative or decrease, and the last must be ",
         groups.cover_rows ? "" : "at most ", groups.rows, ", the number of rows",
         may_be_counts ? " (if these are counts, pass their running sum)" : "",
         may_be_counts && groups.cover_rows ? names_.unused_rows_hint : "");
  }
}

gq_tensor Call::describe(Role role) const {
  return shapes_[role].rank > 0 ? arguments_.describe_output(names_.output(role), shapes_[role])
                                : gq_tensor{};
}

void Call::check_outputs(const ByRole<const gq_tensor*>& outputs) {
  for (const auto& [role, word, field] : kChoices<Role>) {
    if (shapes_[role].rank > 0)
      arguments_.add(names_.output(role), outputs[role], shapes_[role], pitch_of(role), true);
  }
  arguments_.check_memory();
}

void Call::place(Side& side, const gq_tensor* data, const gq_tensor* scales) const {
  if (!side.wanted) return;
  const Scheme& scheme = plan_.scheme;
  side.data = lines_of<uint8_t>(*data, side.column_major);
  side.lines = data->shape[side.column_major ? 1 : 0];
  side.line_bytes = data->shape[side.column_major ? 0 : 1] * element_bytes(data->dtype);
  if (shapes_[roles_of(side.axis).scales].rank > 0) {
    side.scales = static_cast<uint8_t*>(scales->data);
    side.scale_bytes = extent_bytes(*scales);
  }
  const bool whole = scheme.block == kWholeRow;
  constexpr int kBeyondAnyRow = 62;
  side.block_shift = whole ? kBeyondAnyRow : std::countr_zero(static_cast<unsigned>(scheme.block));
  side.scales_per_row =
      whole ? 1 : pad_to((plan_.cols + scheme.block - 1) >> side.block_shift, side.block_multiple);
}

const Plan& Call::plan(const ByRole<const gq_tensor*>& outputs) {
  using enum Role;
  check_outputs(outputs);
  check_group_ends();
  const auto memory = [&](Role role) { return shapes_[role].rank > 0 ? outputs[role]->data : nullptr; };
  for (Side* side : {&plan_.row, &plan_.col}) {
    const SideRoles roles = roles_of(side->axis);
    place(*side, outputs[roles.data], outputs[roles.scales]);
    side->amax = static_cast<float*>(memory(roles.amax));
    side->global_scale = static_cast<float*>(memory(roles.global_scale));
  }
  if (seed_on_cpu_ != nullptr) memcpy(&plan_.random.seed, seed_on_cpu_, sizeof plan_.random.seed);
  plan_.padded_ends = static_cast<int32_t*>(memory(kPaddedEnds));
  plan_.row_weight_grad = static_cast<float*>(memory(kRowWeightGrad));
  return plan_;
}

DequantizePlan Call::plan_dequantize(const Request& request, const gq_tensor* data, const gq_tensor* scales) {
  Call call(request, true);
  Side& side = call.plan_.row.wanted ? call.plan_.row : call.plan_.col;
  call.arguments_.add("data", data, call.shapes_[roles_of(side.axis).data], Pitch::kFree, false);
  call.arguments_.add("scales", scales, call.shapes_[roles_of(side.axis).scales], Pitch::kDense, false);
  if (request.global_scale != nullptr)
    side.global_scale = const_cast<float*>(call.take_amaxes("global_scale", request.global_scale));
  call.arguments_.check_memory();
  call.check_group_ends();
  call.place(side, data, scales);
  return {call.plan_, side, call.plan_.source.dtype, lines_of<uint8_t>(*request.x)};
}

}  // namespace gatequant
