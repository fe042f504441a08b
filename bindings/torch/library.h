// torch.ops.gatequant.
#pragma once

#include "common/operators.h"
#include "torch/abi.h"

namespace gatequant::bindings::torch {

// The ways in which each operator is defined.
struct Form {
  bool into;   // NAME_into: the stack starts with a list of outputs to fill, and there are no results
  bool eager;  // _NAME: takes the arrays alone, and finds the other arguments in `eager_values`
};

// `extension` is torch._C's path.
void register_operators(const char* extension);

// Takes the arguments from `stack` and leaves the results there.
void run_on_stack(const Operator& op, Form form, Slot* stack);

// The arguments of an eager call. Options would take as long to cross torch's ABI as a small call's work.
inline thread_local std::pmr::vector<Value>* eager_values = nullptr;

// This thread's latest failure in an operator. An exception loses its kind on its way through torch.
inline thread_local std::optional<CallError> failure;

// torch's OpenMP workers do not survive a fork, so a child runs on the library's own pool.
inline bool forked = false;

}  // namespace gatequant::bindings::torch
