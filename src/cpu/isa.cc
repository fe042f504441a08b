#include "cpu/isa.h"

#include <vector>

#include "reference/backend.h"

namespace gatequant::cpu {

std::span<const Isa> supported_isas() {
  static const std::vector<Isa> isas = {{"reference", "reference", &reference::backend()}};
  return isas;
}

}  // namespace gatequant::cpu
