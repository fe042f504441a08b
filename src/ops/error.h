// How argument checks report a fault. The C interface turns it into a status.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "gatequant/gatequant.h"

namespace gatequant {

class CallError : public std::runtime_error {
 public:
  CallError(gq_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  gq_status status() const { return status_; }

 private:
  gq_status status_;
};

template <class... Parts>
// NOLINTNEXTLINE(performance-unnecessary-value-param): literals of any length then share an instance
[[noreturn, gnu::cold, gnu::noinline]] void fail(gq_status status, Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw CallError(status, message.str());
}

template <class... Parts>
void require(bool holds, Parts... parts) {
  if (!holds) fail(GQ_BAD_VALUE, parts...);
}

}  // namespace gatequant
