// Every vector back end that this machine can run.
#include "cpu/isa.h"
#include "tester/tester.h"

namespace gatequant::test {

const std::vector<Target>& targets() {
  static const std::vector<Target> all = [] {
    std::vector<Target> found;
    const auto isas = cpu::supported_isas();
    for (const cpu::Isa& isa : isas.first(isas.size() - 1)) found.push_back({isa.variant, isa.backend});
    return found;
  }();
  return all;
}

int default_random_cases() { return 400; }

// Such outputs are written with streaming stores. stress/size_test.cc does the same for the other formats.
TEST(Cpu, FloatSchemesAndFp6BeyondTheCache) {
  struct Setting {
    CallKind call;
    gq_dtype fmt;
    int64_t cols;
  };
  using enum CallKind;
  for (const auto& [call, fmt, cols] : {Setting{kMx, GQ_NVFP4, 4100},
                                        {kMx, GQ_E2M3, 4096},
                                        {kMx, GQ_FP8_BLOCK, 4096},
                                        {kFakeQuant, GQ_NVFP4, 4100}}) {
    Case c{.call = call, .dtype = GQ_FLOAT32, .rows = 1230, .cols = cols};
    c.mx.fmt = fmt;
    c.mx.axes = GQ_AXES_ROW;
    EXPECT_TRUE(matches_reference(c));
  }
}

}  // namespace gatequant::test
