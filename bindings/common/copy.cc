// The hosts' own copies would not do: torch's hangs in a forked child, and NumPy's uses one thread.
#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "common/host.h"
#include "cpu/workers.h"

namespace gatequant::bindings {
namespace {

constexpr int64_t kTile = 64;
constexpr int64_t kUnitCols = 16 * kTile;

// Where each of a tile's rows starts in the array.
using RowStarts = std::array<const char*, kTile>;

const char* row_start(const Array& array, int64_t row) {
  const auto* start = static_cast<const char*>(array.data);
  for (size_t dim = array.shape.size() - 1; dim-- > 0; row /= array.shape[dim]) {
    start += row % array.shape[dim] * array.stride_bytes(dim);
  }
  return start;
}

template <class Item>
void copy_items(const Array& array, Item* dense, const gq_context& context) {
  const int64_t rows = std::reduce(array.shape.begin(), array.shape.end() - 1, int64_t{1}, std::multiplies());
  const int64_t cols = array.shape.back();
  const int64_t step = array.stride_bytes(array.shape.size() - 1);
  const int64_t across = ceil_div(cols, kUnitCols);
  const auto copy_unit = [&](RowStarts& starts, int64_t unit) {
    const int64_t top = unit / across * kTile;
    const int64_t height = std::min(kTile, rows - top);
    const int64_t end = std::min(cols, (unit % across + 1) * kUnitCols);
    for (int64_t row = 0; row < height; ++row) starts[row] = row_start(array, top + row);
    // Far-apart columns go a few at a time, so that their cache lines last for all the rows.
    const int64_t width = std::abs(step) < kTile ? kUnitCols : 8;
    for (int64_t left = unit % across * kUnitCols; left < end; left += width) {
      for (int64_t row = 0; row < height; ++row) {
        const char* from = starts[row];
        Item* to = dense + (top + row) * cols;
        for (int64_t col = left; col < std::min(end, left + width); ++col) {
          std::memcpy(to + col, from + col * step, sizeof(Item));
        }
      }
    }
  };
  cpu::Workers workers(context, rows * cols);
  workers.run<RowStarts>(ceil_div(rows, kTile) * across, [&](RowStarts& starts, cpu::UnitQueue& queue) {
    while (const std::optional<int64_t> unit = queue.take()) copy_unit(starts, *unit);
  });
}

}  // namespace

void Host::copy(const Array& array, void* dense, const gq_context& context) {
  switch (array.item_bytes) {
    case 1: return copy_items(array, static_cast<uint8_t*>(dense), context);
    case 2: return copy_items(array, static_cast<uint16_t*>(dense), context);
    case 4: return copy_items(array, static_cast<uint32_t*>(dense), context);
    default: return copy_items(array, static_cast<uint64_t*>(dense), context);
  }
}

}  // namespace gatequant::bindings
