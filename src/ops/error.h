// How argument checks report a fault. The C interface turns it into a status.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "gatequant/gatequant.h"

namespace gatequant {

// Its message starts with the name of the argument at fault, which is empty if none is.
struct CallError : std::runtime_error {
  CallError(gq_status code, const std::string& name, const std::string& rest)
      : std::runtime_error(name + rest), status(code), argument(name) {}

  gq_status status;
  std::string argument;
};

// In parts, so that a binding can put its own name for a dtype that the library does not know.
struct DtypeError : CallError {
  DtypeError(const std::string& name, const std::string& found, const std::string& choices)
      : CallError(GQ_BAD_DTYPE, name, " has dtype " + found + ", but must be " + choices), allowed(choices) {}

  std::string allowed;
};

template <class... Parts>
std::string text_of(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// "a, b or c"
template <class Items, class Name>
std::string one_of(const Items& items, Name name) {
  std::string text;
  size_t left = std::size(items);
  for (const auto& item : items) text += text_of(name(item), --left == 0 ? "" : left == 1 ? " or " : ", ");
  return text;
}

template <class... Parts>
// NOLINTNEXTLINE(performance-unnecessary-value-param): literals of any length then share an instance
[[noreturn, gnu::cold, gnu::noinline]] void fail(gq_status status, const char* argument, Parts... parts) {
  throw CallError(status, argument, text_of(parts...));
}

template <class... Parts>
void require(bool holds, const char* argument, Parts... parts) {
  if (!holds) fail(GQ_BAD_VALUE, argument, std::move(parts)...);
}

}  // namespace gatequant
