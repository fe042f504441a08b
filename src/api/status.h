// Turns exceptions into a status and a message, at the edge of a C interface.
#pragma once

#include <array>
#include <cstdio>
#include <new>

#include "ops/error.h"

namespace gatequant {

// Fixed, so that reporting a failed allocation needs none.
using ErrorText = std::array<char, 512>;

template <class Body>
gq_status status_of(ErrorText& text, Body body) noexcept {
  const auto report = [&](gq_status status, const char* message) {
    std::snprintf(text.data(), text.size(), "%s", message);
    return status;
  };
  try {
    body();
    return GQ_OK;
  } catch (const CallError& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(GQ_OUT_OF_MEMORY, "out of memory for gatequant's working tiles");
  } catch (const std::exception& error) {
    return report(GQ_SYSTEM_ERROR, error.what());
  }
}

}  // namespace gatequant
