// The CUDA back end's own source, compiled for the emulator.
#include "cuda/backend.cu"  // NOLINT(bugprone-suspicious-include)
