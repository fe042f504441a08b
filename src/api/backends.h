// Chooses the back end for a device.
#pragma once

#include "cpu/isa.h"

namespace gatequant {

// The best that the machine has, as capped by GATEQUANT_ISA. Fails if that names no instruction set.
const cpu::Isa& chosen_isa();

const Backend& backend_for(gq_device device);

gq_device device_of(const void* address);

bool built_with_cuda();

}  // namespace gatequant
