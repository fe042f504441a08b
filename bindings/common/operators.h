// The operators as NumPy and torch both see them.
#pragma once

#include <vector>

#include "common/call.h"

namespace gatequant::bindings {

struct Operator {
  const char* name;
  std::vector<Parameter> parameters;
  std::string_view returns;  // in torch's schema language
  void (*run)(Call& call);

  // Whether the options decide how many results there are.
  bool returns_list() const { return returns == "Tensor[]"; }
};

inline constexpr size_t kOperatorCount = 7;

const std::array<Operator, kOperatorCount>& operators();

}  // namespace gatequant::bindings
