// What a back end provides.
#pragma once

#include "plan/plan.h"

namespace gatequant {

struct Execution {
  gq_context context;
  int device_index;
};

// Null on success, else a message that outlives the call.
using Failure = const char*;

// Plans come checked, but may be empty in either dimension. A back end throws only std::bad_alloc,
// and only before its first write.
class Backend {
 public:
  virtual Failure run(const Plan& plan, const Execution& execution) const = 0;
  virtual Failure run(const DequantizePlan& plan, const Execution& execution) const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace gatequant
