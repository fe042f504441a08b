# The Python examples; docs/examples.md describes them. Some download a model from Hugging Face.
.PHONY: examples example-activations example-moe example-w8a8 perplexity

EXAMPLES := $(VENV)/.examples

$(EXAMPLES): pyproject.toml | $(PACKAGE)
	$(INSTALL) --group examples
	@touch $@

examples: example-activations example-moe example-w8a8

example-activations: $(PACKAGE) $(EXAMPLES)
	$(BIN)/python examples/real_activations.py

example-moe: $(PACKAGE) $(EXAMPLES)
	$(BIN)/python examples/train_moe.py

example-w8a8: $(PACKAGE) $(EXAMPLES)
	$(BIN)/python examples/w8a8.py

perplexity: $(PACKAGE) $(EXAMPLES)
	$(BIN)/python examples/perplexity.py $(PERPLEXITY_OPTIONS)

test-python lint-python: $(EXAMPLES)
