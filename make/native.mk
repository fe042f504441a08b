# Checks of the C and C++ code. docs/testing.md says what each covers.

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CLANG_FORMAT ?= .venv/bin/clang-format
CLANG_TIDY ?= .venv/bin/clang-tidy
NATIVE_FILES = $(shell find $(wildcard include src bindings tests bench examples) -type f \
	\( -name '*.c' -o -name '*.cc' -o -name '*.cu' -o -name '*.h' -o -name '*.hpp' -o -name '*.cuh' -o -name '*.inc' \))

.PHONY: test-cpp test-sanitize test-install lint-cpp

# $(call build_preset,PRESET,TARGETS,CONFIGURE OPTIONS)
build_preset = cmake --preset $(1) --log-level=WARNING $(3) && cmake --build build/$(1) -j $(JOBS) --target $(2)
# $(call run_tests,PRESET,CTEST OPTIONS)
run_tests = ctest --test-dir build/$(1) -j $(JOBS) --output-on-failure --no-tests=error $(2)

test-cpp:
	$(call build_preset,test,all)
	$(call run_tests,test)

test-sanitize:
	$(call build_preset,sanitize,all)
	$(call run_tests,sanitize)

test-install:
	$(call build_preset,test,gatequant gatequant_aclnn)
	tests/install/check.sh build/test

lint-cpp:
	$(CLANG_FORMAT) --dry-run --Werror $(NATIVE_FILES)
	cmake --preset test --log-level=WARNING
	printf '%s\n' $(filter %.c %.cc,$(NATIVE_FILES)) | xargs -P $(JOBS) -n 1 $(CLANG_TIDY) -p build/test --quiet
