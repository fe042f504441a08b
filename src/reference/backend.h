// Plain loops that define every byte. They also serve CPUs that have no vector back end.
#pragma once

#include "plan/backend.h"

namespace gatequant::reference {

// Runs on the calling thread, which must be in IEEE 754's default mode.
const Backend& backend();

}  // namespace gatequant::reference
