// Each driver cuts a plan into tiles, and takes each tile through the vector loops.
#pragma once

#include "cpu/kernels.h"

namespace gatequant::cpu {

void drive(const Kernels& kernels, const MxPlan& plan, const gq_context& context);
void drive(const Kernels& kernels, const GateGeluPlan& plan, const gq_context& context);
void drive(const Kernels& kernels, const GluQuantPlan& plan, const gq_context& context);
void drive(const Kernels& kernels, const DequantizePlan& plan, const gq_context& context);

}  // namespace gatequant::cpu
