#include "stress/periodic_call.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <system_error>

#include "reference/backend.h"
#include "stress/plans.h"

namespace gatequant::test {
namespace {

void check_system(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

int64_t row_bytes(const gq_tensor& dense) { return dense.strides[0] * element_bytes(dense.dtype); }

bool take(uint8_t* got, const uint8_t* want, int64_t bytes) {
  const bool same = std::equal(got, got + bytes, want);
  std::fill_n(got, bytes, 0);
  return same;
}

bool take_rows(const gq_tensor& got, int64_t row, const gq_tensor& want) {
  return want.rank == 0 ||
         take(&bytes_of(got)[row * row_bytes(got)], bytes_of(want).data(), extent_bytes(want));
}

// `row` is where the rows of `alone` lie in the group `span` of `whole`.
bool take_side(Axis axis, const Plan& whole, const GroupSpan& span, int64_t row, const Plan& alone) {
  const Side& got = axis == Axis::kRow ? whole.row : whole.col;
  const Side& want = axis == Axis::kRow ? alone.row : alone.col;
  if (!got.wanted) return true;
  const GroupSpan only = GroupSpan{}.next(alone.groups, alone.rows);
  const int64_t packed = codes_per_pack(alone.scheme.element);
  const CodePlace first = code_place(got, span, row, 0);
  bool same = true;
  for (int64_t line = 0; line < (got.column_major ? alone.cols : alone.rows); ++line) {
    same &= take(got.data.line(first.line + line) + first.index / packed, want.data.line(line),
                 ceil_div(got.column_major ? alone.rows : alone.cols, packed));
  }
  for (int64_t r = 0; r < alone.rows; r += axis == Axis::kCol ? kMxBlock : 1) {
    for (int64_t c = 0; c < alone.cols; c += axis == Axis::kRow ? kMxBlock : 1) {
      uint8_t& scale = got.scales[scale_offset(whole, got, span, row + r, c)];
      same &= std::exchange(scale, 0) == want.scales[scale_offset(alone, want, only, r, c)];
    }
  }
  return same;
}

bool all_zero(std::span<const uint8_t> bytes) {
  return bytes.empty() ||
         (bytes[0] == 0 && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

ApiCall dequantizer(const ApiCall& quantizer, int32_t axes, void* values) {
  const Plan g = plan_of(quantizer);
  const gq_mx_outputs& out = quantizer.out;
  ApiCall call{
      .op = Op::kDequantize, .x = gq_matrix(values, GQ_BFLOAT16, g.rows, g.cols), .ends = quantizer.ends};
  call.out.row_data = axes == GQ_AXES_ROW ? out.row_data : out.col_data;
  call.out.row_scales = axes == GQ_AXES_ROW ? out.row_scales : out.col_scales;
  call.mx.fmt = static_cast<gq_dtype>(g.scheme.element);
  call.mx.axes = axes;
  call.mx.layout = static_cast<int32_t>(request_of(quantizer).layout);
  call.mx.allow_unused_rows = quantizer.mx.allow_unused_rows;
  return call;
}

}  // namespace

PeriodicCall::PeriodicCall(const ApiCall& settings, int64_t rows, int64_t cols,
                           std::vector<int64_t> group_ends)
    : ApiCall(settings), cols_(cols), ends_(std::move(group_ends)) {
  describe_inputs(*this, rows, cols, std::ssize(ends_));
  if (ends.rank == 0) ends_ = {rows};
  if (query() != GQ_OK) throw std::runtime_error(gq_last_error());
  for (gq_tensor* tensor : tensors()) {
    if (tensor->rank == 0 || tensor == &ends) continue;
    if (writes(tensor) || tensor == &factors) {
      tensor->data = map(extent_bytes(*tensor));
    } else {
      map_periodic(*tensor);
    }
  }
  fill_randomly(bytes_of(factors), GQ_FLOAT32, 0);
  ends.data = ends_.data();
}

PeriodicCall::~PeriodicCall() {
  for (const std::span<uint8_t> mapping : mappings_) munmap(mapping.data(), mapping.size());
}

void* PeriodicCall::map(int64_t bytes) {
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  check_system(memory != MAP_FAILED);
  madvise(memory, bytes, MADV_HUGEPAGE);
  return mappings_.emplace_back(static_cast<uint8_t*>(memory), bytes).data();
}

// Maps the same few megabytes again and again.
void PeriodicCall::map_periodic(gq_tensor& input) {
  const int64_t period = kPeriod * row_bytes(input);
  const int64_t unit = round_up<int64_t>(4 << 20, std::lcm<int64_t>(period, sysconf(_SC_PAGESIZE)));
  const int64_t bytes = round_up(extent_bytes(input), unit);
  auto* start = static_cast<uint8_t*>(map(bytes));
  const int file = memfd_create("period", 0);
  check_system(file >= 0 && ftruncate(file, unit) == 0);
  for (int64_t at = 0; at < bytes; at += unit) {
    const int flags = MAP_SHARED | MAP_FIXED | MAP_POPULATE;
    check_system(mmap(start + at, unit, PROT_READ | PROT_WRITE, flags, file, 0) != MAP_FAILED);
  }
  close(file);
  fill_randomly({start, static_cast<size_t>(period)}, input.dtype, mappings_.size());
  for (int64_t at = period; at < unit; at += period) std::copy_n(start, period, start + at);
  input.data = start;
}

void PeriodicCall::poison_outputs() {
  for (const gq_tensor* tensor : tensors()) {
    if (writes(tensor)) std::ranges::fill(bytes_of(*tensor), kPoison);
  }
}

std::vector<PeriodicCall::Piece> PeriodicCall::pieces() {
  std::vector<Piece> all;
  for_each_group(
      {ends_.data(), std::ssize(ends_), x.shape[0], group_padding(request_of(*this).scheme), true, false},
      [&](const GroupSpan& span) {
        for (int64_t row = span.start; row < span.end; row += kPeriod) {
          const int64_t first = row % kPeriod;
          const int64_t rows = std::min(kPeriod, span.end - row);
          const auto [place, is_new] = alone_.try_emplace({first, rows}, *this, rows, cols_);
          Sample& alone = place->second;
          all.push_back({span, row, &alone});
          if (!is_new) continue;
          for (const auto input : {&ApiCall::x, &ApiCall::grad, &ApiCall::row_weight}) {
            if ((this->*input).rank != 0)
              (alone.*input).data = &bytes_of(this->*input)[first * row_bytes(this->*input)];
          }
          alone.factors = factors;
          if (alone.ends.rank != 0)
            std::fill_n(static_cast<int64_t*>(alone.ends.data), alone.ends.shape[0], rows);
          run_on(reference::backend(), alone);
        }
      });
  return all;
}

testing::AssertionResult PeriodicCall::check_and_clear() {
  const bool is_mx = op != Op::kGateGelu && op != Op::kGluQuant && op != Op::kQuant;
  const Plan whole = plan_of(*this);
  for (const auto& [span, row, alone] : pieces()) {
    const bool same = is_mx ? take_side(Axis::kRow, whole, span, row, plan_of(*alone)) &&
                                  take_side(Axis::kCol, whole, span, row, plan_of(*alone)) &&
                                  take_rows(out.row_weight_grad, row, alone->out.row_weight_grad)
                            : take_rows(out.row_data, row, alone->out.row_data) &&
                                  take_rows(out.row_scales, row, alone->out.row_scales);
    if (!same) return testing::AssertionFailure() << "the rows from " << row << " differ";
  }
  int64_t padded_end = 0;
  for (size_t group = 0; whole.padded_ends != nullptr && group < ends_.size(); ++group) {
    padded_end += round_up(ends_[group] - (group > 0 ? ends_[group - 1] : 0), kMxBlock);
    if (std::exchange(whole.padded_ends[group], 0) != padded_end) {
      return testing::AssertionFailure() << "padded end " << group << " differs";
    }
  }
  for (const gq_tensor* tensor : tensors()) {
    if (writes(tensor) && !all_zero(bytes_of(*tensor)))
      return testing::AssertionFailure() << "padding is not 0";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult PeriodicCall::check_dequantize(int32_t axes) {
  ApiCall whole = dequantizer(*this, axes, nullptr);
  whole.x.data = map(extent_bytes(whole.x));
  if (whole.run() != GQ_OK) return testing::AssertionFailure() << gq_last_error();
  std::map<const Sample*, std::vector<uint16_t>> expected;
  for (const auto& [span, row, alone] : pieces()) {
    const auto [place, is_new] = expected.try_emplace(alone, alone->x.shape[0] * whole.x.shape[1]);
    const ApiCall part = dequantizer(*alone, axes, place->second.data());
    if (is_new) run_on(reference::backend(), part);
    if (!take_rows(whole.x, row, part.x))
      return testing::AssertionFailure() << "the rows from " << row << " differ";
  }
  munmap(mappings_.back().data(), mappings_.back().size());
  mappings_.pop_back();
  return testing::AssertionSuccess();
}

}  // namespace gatequant::test
