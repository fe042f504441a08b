// torch.ops.gatequant.
#pragma once

#include "common/operators.h"
#include "torch/abi.h"

namespace gatequant::bindings::torch {

// Defines each operator, and NAME_into, which fills the caller's outputs. `extension` is torch._C's path.
void register_operators(const char* extension);

// Takes the arguments from `stack` and leaves the results there. With `into`, the stack starts with a list
// of outputs to fill, and there are no results.
void run_on_stack(const Operator& op, bool into, Slot* stack);

// This thread's latest failure in an operator. An exception loses its kind on its way through torch.
inline thread_local std::optional<CallError> failure;

// torch's OpenMP workers do not survive a fork, so a child runs on the library's own pool.
inline bool forked = false;

}  // namespace gatequant::bindings::torch
