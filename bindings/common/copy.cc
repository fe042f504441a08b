// The hosts' own copies would not do: torch's hangs in a forked child, and NumPy's uses one thread.
#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "common/host.h"
#include "cpu/workers.h"

namespace gatequant::bindings {
namespace {

constexpr int64_t kUnitRows = 32;
constexpr int64_t kUnitCols = 2048;

const char* row_start(const Array& array, int64_t row) {
  const auto* start = static_cast<const char*>(array.data);
  for (size_t dim = array.shape.size() - 1; dim-- > 0; row /= array.shape[dim]) {
    start += row % array.shape[dim] * array.stride_bytes(dim);
  }
  return start;
}

// One unit of work: rows from `top`, and columns from `left`.
template <class Item>
void copy_unit(const Array& array, void* dense, int64_t top, int64_t height, int64_t left) {
  const int64_t cols = array.shape.back();
  const int64_t step = array.stride_bytes(array.shape.size() - 1);
  const int64_t right = std::min(cols, left + kUnitCols);
  std::array<const char*, kUnitRows> starts{};
  for (int64_t row = 0; row < height; ++row) starts[row] = row_start(array, top + row);
  // Far-apart columns go a few at a time, so that their cache lines last for all the rows.
  const int64_t width = std::abs(step) < int64_t{cpu::kCacheLine} ? kUnitCols : 16;
  for (; left < right; left += width) {
    const int64_t count = std::min(width, right - left);
    for (int64_t row = 0; row < height; ++row) {
      const char* from = starts[row] + left * step;
      Item* to = static_cast<Item*>(dense) + (top + row) * cols + left;
#pragma GCC unroll 8
      for (int64_t col = 0; col < count; ++col) std::memcpy(to + col, from + col * step, sizeof(Item));
    }
  }
}

}  // namespace

void Host::copy(const Array& array, void* dense, const gq_context& context) {
  constexpr std::array kBySize = {copy_unit<uint8_t>, copy_unit<uint16_t>, copy_unit<uint32_t>,
                                  copy_unit<uint64_t>};
  const auto copy = kBySize.at(std::countr_zero(static_cast<uint64_t>(array.item_bytes)));
  const int64_t rows = std::reduce(array.shape.begin(), array.shape.end() - 1, int64_t{1}, std::multiplies());
  const int64_t across = ceil_div(array.shape.back(), kUnitCols);
  cpu::Workers workers(context, rows * array.shape.back());
  workers.run<char>(ceil_div(rows, kUnitRows) * across, [&](char& /*scratch*/, cpu::UnitQueue& queue) {
    while (const std::optional<int64_t> unit = queue.take()) {
      const int64_t top = *unit / across * kUnitRows;
      copy(array, dense, top, std::min(kUnitRows, rows - top), *unit % across * kUnitCols);
    }
  });
}

}  // namespace gatequant::bindings
