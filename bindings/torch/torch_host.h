// Runs an operator on the arguments that torch's dispatcher hands over.
#pragma once

#include "common/operators.h"
#include "torch/abi.h"

namespace gatequant::bindings::torch {

// Takes the arguments from `stack` and leaves the results there. With `into`, the stack starts with a list
// of outputs to fill, and there are no results.
void run_on_stack(const Operator& op, bool into, Slot* stack);

// torch's OpenMP workers do not survive a fork, so a child runs on the library's own pool.
void leave_torch_threads();

}  // namespace gatequant::bindings::torch
