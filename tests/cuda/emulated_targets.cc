// The emulator in both thread orders: one with Hopper's FP8 conversion, and one without, as on Ampere.
#include "cuda/backend.h"
#include "emulator.h"
#include "tester/tester.h"

namespace gatequant::test {
namespace {

class Emulated final : public Backend {
 public:
  Emulated(bool reversed, bool converts_to_fp8) : reversed_(reversed), converts_to_fp8_(converts_to_fp8) {}

  Failure run(const Plan& plan, const Execution& execution) const override {
    return emulate(plan, execution);
  }
  Failure run(const DequantizePlan& plan, const Execution& execution) const override {
    return emulate(plan, execution);
  }

 private:
  template <class AnyPlan>
  Failure emulate(const AnyPlan& plan, const Execution& execution) const {
    emulator::settings.reversed = reversed_;
    emulator::settings.converts_to_fp8 = converts_to_fp8_;
    return cuda::backend().run(plan, execution);
  }

  bool reversed_;
  bool converts_to_fp8_;
};

}  // namespace

const std::vector<Target>& targets() {
  static const Emulated forward(false, true);
  static const Emulated reversed(true, false);
  static const std::vector<Target> all = {{"emulator", &forward}, {"emulator, reversed", &reversed}};
  return all;
}

int default_random_cases() { return 200; }

}  // namespace gatequant::test
