// Chooses the back end for a device, and runs plans on it.
#pragma once

#include "cpu/isa.h"
#include "ops/error.h"

namespace gatequant {

// The best that the machine has, as capped by GATEQUANT_ISA. Fails if that names no instruction set.
const cpu::Isa& chosen_isa();

const Backend& backend_for(gq_device device);

// The thread must be in IEEE 754's default mode, from the preset on: see cpu/float_mode.h.
template <class AnyPlan>
void run(const AnyPlan& plan, gq_device device, const gq_context* context) {
  const Execution execution{context != nullptr ? *context : gq_context{}, device.index};
  require(execution.context.max_workers >= 0, "max_workers", " is ", execution.context.max_workers,
          ", but must not be negative");
  if (const Failure failure = backend_for(device).run(plan, execution)) fail(GQ_DEVICE_ERROR, "", failure);
}

gq_device device_of(const void* address);

bool built_with_cuda();

}  // namespace gatequant
