# docs/benchmarks.md describes these.
.PHONY: bench bench-overhead

bench: $(PACKAGE) $(VENV)/.examples
	$(call build_preset,test,gatequant_bench,-DGATEQUANT_BENCH=ON)
	$(BIN)/python bench/sweep.py build/test/bench/gatequant_bench $(BENCH_OPTIONS)

bench-overhead: $(PACKAGE)
	$(BIN)/python bench/overhead.py
