# docs/benchmarks.md describes these.
.PHONY: bench bench-models bench-overhead

bench: $(PACKAGE) $(VENV)/.examples
	$(call build_preset,test,gatequant_bench,-DGATEQUANT_BENCH=ON)
	$(BIN)/python bench/sweep.py build/test/bench/gatequant_bench $(BENCH_OPTIONS)

bench-models: $(PACKAGE) $(VENV)/.examples
	$(BIN)/python bench/models.py train
	$(BIN)/python bench/models.py serve

bench-overhead: $(PACKAGE)
	$(BIN)/python bench/overhead.py
