// Turns exceptions into a status and a message, at the edge of a C interface.
#pragma once

#include <array>
#include <cstdio>
#include <new>

#include "ops/error.h"

namespace gatequant {

// Fixed, so that reporting a failed allocation needs none.
struct LastError {
  std::array<char, 512> message;
  std::array<char, 32> argument;
};

template <class Body>
gq_status status_of(LastError& last, Body body) noexcept {
  const auto report = [&](gq_status status, const char* message, const char* argument = "") {
    std::snprintf(last.message.data(), last.message.size(), "%s", message);
    std::snprintf(last.argument.data(), last.argument.size(), "%s", argument);
    return status;
  };
  try {
    body();
    return GQ_OK;
  } catch (const CallError& error) {
    return report(error.status, error.what(), error.argument.c_str());
  } catch (const std::bad_alloc&) {
    return report(GQ_OUT_OF_MEMORY, "out of memory for gatequant's working tiles");
  } catch (const std::exception& error) {
    return report(GQ_SYSTEM_ERROR, error.what());
  }
}

}  // namespace gatequant
