#include "gatequant/gatequant.h"

const char* gq_version() { return GATEQUANT_VERSION; }
