// torch.ops.gatequant.
#pragma once

#include <optional>

#include "ops/error.h"

namespace gatequant::bindings::torch {

// Defines each operator, and NAME_into, which fills the caller's outputs. `extension` is torch._C's path.
void register_operators(const char* extension);

// This thread's latest failure in an operator. An exception loses its kind on its way through torch.
std::optional<CallError> take_failure();

}  // namespace gatequant::bindings::torch
