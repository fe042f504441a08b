# docs/cuda.md describes these.
.PHONY: test-cuda gpu-deps gpu-check

DEPS ?= .deps/offline
NEED_NVCC = $(call need,nvcc --version,nvcc 12 or later on PATH)

# cuobjdump and nvdisasm install themselves beside NVIDIA's Python packages.
test-cuda: $(TOOLS) $(VENV)/.cuda
	$(NEED_NVCC)
	$(call build_preset,test,gatequant_cuda_tests,-DGATEQUANT_CUDA_TESTS=ON)
	$(call run_tests,test,-C cuda -R cuda)
	PATH="$$(echo $(CURDIR)/$(VENV)/lib/python*/site-packages/nvidia/cu13/bin):$$PATH" \
	  $(BIN)/python bench/inspect_cuda.py build/test/tests/cuda/gatequant_cuda_gpu_test

gpu-deps: $(TOOLS)
	$(NEED_NVCC)
	cmake -B build/gpu-deps -G Ninja --log-level=WARNING \
	  -DGATEQUANT_TESTS=ON -DGATEQUANT_CUDA_TESTS=ON -DGATEQUANT_GTEST_FROM_SOURCE=ON
	cmake --build build/gpu-deps --target gatequant_offline_dependencies

# Installs nothing, and uses the machine's own tools.
gpu-check: PATH := $(USERS_PATH)
gpu-check:
	$(NEED_NVCC)
	$(call need,test -d $(DEPS)/hwy -a -d $(DEPS)/googletest,the folder that 'make gpu-deps' fills: copy it to $(DEPS) or set DEPS)
	$(if $(REHEARSE),,$(call need,nvidia-smi --list-gpus,a GPU for this check: REHEARSE=1 tries the rest without one))
	PYTHON=$(PYTHON) tests/cuda/check_gpu.sh $(abspath $(DEPS)) $(if $(REHEARSE),--rehearse)
