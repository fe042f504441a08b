// NVIDIA GPUs, from Ampere on.
#pragma once

#include "plan/backend.h"

namespace gatequant::cuda {

// Each call is one launch on the execution's device and stream. It neither allocates nor waits.
const Backend& backend();

}  // namespace gatequant::cuda
