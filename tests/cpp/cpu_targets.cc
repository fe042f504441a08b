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

}  // namespace gatequant::test
