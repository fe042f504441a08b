// One expert layer's activation from C++: SwiGLU into MXFP8 along both axes, and back.
#include <gatequant/gatequant.hpp>
#include <iostream>
#include <vector>

namespace gq = gatequant;

int main() try {
  constexpr int64_t kRows = 100;
  constexpr int64_t kCols = 96;
  const std::vector<float> values(kRows * 2 * kCols, 3);  // each row: gates, then ups
  const std::vector<int32_t> expert_ends = {44, 44, 100};

  const gq::MxOptions mx{.fmt = gq::Dtype::kE4M3, .group_ends = gq::Tensor::vector(expert_ends)};
  const gq::MxPair pair = gq::glu_mx_quant(gq::Tensor::matrix(values, kRows, 2 * kCols), {}, mx);
  std::cout << "row scales: " << pair.row.scales.shape()[0] << " x " << pair.row.scales.shape()[1] << '\n';
  std::cout << "column scales: " << pair.col.scales.shape()[0] << " x " << pair.col.scales.shape()[1] << '\n';

  std::vector<float> restored(kRows * kCols);
  gq::mx_dequantize_into(gq::Tensor::matrix(restored, kRows, kCols), pair.col, gq::Axes::kCol, mx);
  std::cout << "SiLU(3) * 3 = 8.573 comes back as " << restored.back() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
