#include "tester/case.h"

#include <algorithm>
#include <cmath>
#include <ostream>
#include <random>

#include "ops/error.h"
#include "ops/tensors.h"

namespace gatequant::test {
namespace {

// The standard distributions differ between libraries; a seed must mean the same everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint32_t bits() { return static_cast<uint32_t>(engine_()); }
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool one_in(int64_t n) { return between(1, n) == 1; }
  float power_of_two(int low, int high) { return std::ldexp(1.0F, static_cast<int>(between(low, high))); }
  float bell() { return static_cast<float>(between(0, 1 << 22) - between(0, 1 << 22)) * 0x1.3p-20F; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  template <class Enum>
  int32_t any() {
    return numbers_of<Enum>()[between(0, std::ssize(kChoices<Enum>) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

float from_top_bits(Dtype dtype, uint32_t bits) {
  return dtype == Dtype::kFloat32 ? bit_cast<float>(bits) : decode(traits(dtype), bits >> 16);
}

float draw(Data data, Dtype dtype, float row_factor, int64_t index, Random& random) {
  const bool half = dtype == Dtype::kFloat16;
  const float smallest_normal = half ? 0x1p-14F : 0x1p-126F;
  switch (data) {
    case Data::kNormal: return random.bell();
    case Data::kWide: return random.bell() * random.power_of_two(-34, 5) * row_factor;
    case Data::kTies: {
      const float tie = static_cast<float>(random.between(-64, 64)) / 64 * random.power_of_two(-18, 0);
      return tie * random.pick({1.0F, 1.0F, 1 + 0x1p-23F, 1 - 0x1p-24F, 1 + 0x1p-10F});
    }
    case Data::kTiny: return random.bell() * random.power_of_two(-24, 0) * smallest_normal * row_factor;
    case Data::kHuge: return random.bell() / 5 * random.power_of_two(-8, 0) * (half ? 0x1p16F : 0x1.fp127F);
    case Data::kSpecial:
      if (!random.one_in(100)) return random.bell();
      return random.pick({NAN, INFINITY, 0.0F, smallest_normal / 8}) * random.pick({1.0F, -1.0F});
    case Data::kBits: {
      const float value = from_top_bits(dtype, random.bits());
      return std::isfinite(value) ? value : 0.0F;
    }
    default: return from_top_bits(dtype, static_cast<uint32_t>(index) << 16);
  }
}

std::vector<int64_t> draw_group_ends(int64_t rows, Random& random) {
  std::vector<int64_t> ends(random.between(1, random.pick({2, 6, 40})));
  const int64_t step = random.pick({1, 1, 32, 128});
  for (int64_t& end : ends) end = random.between(0, rows) / step * step;
  std::ranges::sort(ends);
  if (!random.one_in(3)) ends.back() = rows;
  return ends;
}

int64_t draw_size(int64_t most, Random& random) {
  const int64_t size =
      random.between(random.one_in(20) ? 0 : 1, random.pick({int64_t{8}, most / 4, most, most}));
  return random.one_in(3) ? round_up(size, random.pick({32, 64, 128})) : size;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Case& c) {
  out << word_for(c.call) << ", seed " << c.seed << ", " << DtypeName{c.dtype} << ' ' << c.rows << 'x'
      << c.cols << ", data " << static_cast<int>(c.data) << ", activation " << c.glu.activation << ", gate "
      << c.glu.gate << ", alpha " << c.glu.alpha << ", limit " << c.glu.limit << ", up_bias " << c.glu.up_bias
      << ", row_weight " << c.row_weight << ", " << word_for(static_cast<Format>(c.mx.fmt)) << ", axes "
      << c.mx.axes << ", rule " << c.mx.scale_rule << ", rounding " << c.mx.rounding << ", layout "
      << c.mx.layout << ", square " << c.mx.square << ", hadamard " << c.mx.hadamard << ", amax scope "
      << c.mx.amax_scope << ", given amax " << c.given_amax << ", glu_quant " << DtypeName{c.glu_quant.fmt}
      << '/' << c.glu_quant.block << ", pair " << c.as_pair << ", extra pitch " << c.extra_pitch
      << ", workers " << c.max_workers << ", group ends";
  for (const int64_t end : c.group_ends) out << ' ' << end;
  return out;
}

bool goes_together(const Case& c) {
  const gq_tensor any{};
  gq_mx_options mx = c.mx;
  if (c.given_amax) mx.amax = &any;
  if (mx.rounding == GQ_ROUND_STOCHASTIC) mx.seed = &any;
  const bool one_side = c.call == CallKind::kDequantize || c.call == CallKind::kFakeQuant;
  if (one_side && mx.axes == GQ_AXES_BOTH) return false;
  try {
    (c.call == CallKind::kFakeQuant ? presets::fake_quant : presets::mx_quant)(nullptr, &mx);
    return true;
  } catch (const CallError&) {
    return false;
  }
}

Case sized(CallKind call, int64_t rows, int64_t cols) {
  Case c{.call = call, .rows = rows, .cols = cols};
  if (call == CallKind::kDequantize || call == CallKind::kFakeQuant) c.mx.axes = GQ_AXES_COL;
  return c;
}

Case random_case(CallKind call, uint64_t seed, int64_t max_rows, int64_t max_cols) {
  Random random(seed * 8 + static_cast<uint64_t>(call));
  Case c{.call = call, .dtype = random.any<Dtype>(), .seed = seed};
  c.rows = draw_size(max_rows, random);
  c.cols = draw_size(max_cols, random);
  c.data = static_cast<Data>(random.between(0, static_cast<int>(Data::kEveryValue) - 1));

  c.glu.activation = random.any<Activation>();
  c.glu.gate = random.any<GateSide>();
  c.as_pair = c.glu.gate == GQ_GATE_LEFT && random.one_in(2);
  if (c.glu.activation == GQ_SILU) c.glu.alpha = random.pick({1.0F, 1.0F, 1.702F});
  if (random.one_in(2)) {
    c.glu.limit = random.pick({INFINITY, 7.0F, 1.0F, 0.0F});
    c.glu.up_bias = random.pick({0.0F, 1.0F});
    c.row_weight = random.one_in(2);
  }

  // The schemes that have no neighbours are drawn more often.
  c.mx.fmt = random.one_in(4) ? random.pick({GQ_NVFP4, GQ_NVFP4, GQ_FP8_BLOCK}) : random.any<Format>();
  do {
    c.mx.axes = random.one_in(4) ? GQ_AXES_BOTH : random.any<Axes>();
    c.mx.scale_rule = random.one_in(3) ? GQ_LEFT_OUT : random.any<ScaleRule>();
    c.mx.layout = random.any<Layout>();
    c.mx.rounding = random.one_in(3) ? GQ_ROUND_RINT : random.any<Rounding>();
    c.mx.square = random.one_in(5);
    c.mx.hadamard = random.one_in(3);
    c.mx.amax_scope = random.any<AmaxScope>();
    c.given_amax = random.one_in(3);
  } while (!goes_together(c));
  if (random.one_in(3)) c.mx.first_row = random.pick({int64_t{5}, (int64_t{1} << 32) - 3});
  if (random.one_in(3)) c.mx.first_col = random.pick({int64_t{2}, int64_t{64}, (int64_t{1} << 36) - 40});
  const int pack = codes_per_pack(scheme_of(static_cast<Format>(c.mx.fmt)).element);
  if (call != CallKind::kFakeQuant)
    c.cols = round_up(c.cols, call == CallKind::kGluBackwardMx ? ceil_div(pack, 2) : pack);
  if (random.one_in(2)) c.group_ends = draw_group_ends(c.rows, random);
  c.ends_dtype = random.pick({GQ_INT64, GQ_INT32});

  c.gate_gelu.constrain = random.pick({0, 1});
  c.gate_gelu.clamp_value = random.pick({128.0F, 1.3F, 0.0F});
  c.gate_gelu.activation = random.pick({GQ_GELU_TANH, GQ_GELU});
  c.glu_quant.fmt = static_cast<gq_dtype>(kRowElements.at(random.between(0, std::ssize(kRowElements) - 1)));
  c.glu_quant.block = random.pick({kWholeRow, kFloatBlock});
  c.smooth = random.one_in(2);

  c.extra_pitch = random.pick({0, 0, 1, 3, 64});
  c.guard = random.pick({Guard::kAfter, Guard::kBefore});
  c.max_workers = random.pick({0, 1, 3});
  return c;
}

void fill_values(const Case& c, const gq_tensor& matrix, bool gated, uint64_t seed) {
  Random random(seed);
  const auto dtype = static_cast<Dtype>(matrix.dtype);
  const int32_t gate = c.call == CallKind::kGateGelu ? GQ_GATE_LEFT : c.glu.gate;
  const bool open_gates = c.data == Data::kTies || c.data == Data::kTiny || c.data == Data::kHuge;
  const float open_gate = c.data == Data::kTies ? 32 : 1.25F;
  const int64_t width = matrix.shape[1];
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    const float row_factor =
        random.pick({1.0F, 1.0F, 0.0F, 0x1p-14F, c.data == Data::kTiny ? 0x1p14F : 0x1p-110F});
    for (int64_t col = 0; col < width; ++col) {
      const bool is_gate =
          gate == GQ_GATE_INTERLEAVED ? col % 2 == 0 : (2 * col < width) == (gate == GQ_GATE_LEFT);
      const int64_t index = row * c.cols + (gated && gate == GQ_GATE_INTERLEAVED ? col / 2 : col % c.cols);
      float value = draw(c.data, dtype, row_factor, index, random);
      if (gated && is_gate && open_gates) value = open_gate;
      if (gated && !is_gate && c.data == Data::kEveryValue) value = random.bell();
      const int64_t at = row * matrix.strides[0] + col;
      if (dtype == Dtype::kFloat32) {
        static_cast<float*>(matrix.data)[at] = value;
      } else {
        // narrow() gives one NaN; inputs may hold any.
        const uint32_t payload = std::isnan(value) ? random.bits() & 0x81FF : 0;
        static_cast<uint16_t*>(matrix.data)[at] = static_cast<uint16_t>(narrow(dtype, value) | payload);
      }
    }
  }
}

void fill_factors(Data data, std::span<float> factors, uint64_t seed) {
  Random random(seed);
  for (float& factor : factors) {
    factor = data == Data::kTies ? random.power_of_two(0, 6) : random.bell() * 8;
    if (data == Data::kSpecial && random.one_in(20)) {
      factor =
          random.pick({bit_cast<float>(0x7FFFFFFFU), bit_cast<float>(0xFFFFFFFFU), INFINITY, 0.0F, 1e-40F});
    }
  }
}

void fill_amaxes(std::span<float> amaxes, uint64_t seed) {
  Random random(seed);
  for (float& amax : amaxes) {
    amax = std::abs(random.bell()) * (random.one_in(3) ? random.power_of_two(-140, 120) : 4);
    if (random.one_in(8)) amax = random.pick({0.0F, -0.0F, -1.0F, INFINITY, NAN, FLT_MAX, 2688.0F});
  }
}

void fill_bytes(std::span<uint8_t> bytes, uint64_t seed) {
  Random random(seed);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random.bits());
}

}  // namespace gatequant::test
