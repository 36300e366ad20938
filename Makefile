PYTHON ?= python3
BIN := .venv/bin
# Each worker takes a run of neighbouring tests, which share fixtures, and then helps the others.
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: demo quick test torch-oldest torch-newest lint acceptance chaos bench gpu docs site

demo: .venv/audio.installed  ## Train the audio recipe on generated sounds
	$(BIN)/samestep demo

quick: .venv/dev.installed  ## Run the CPU's tests, except those marked slow
	$(PYTEST) -m "not (slow or gpu or full)" $(ARGS)

# The GPU's tests need processes of their own. Status 5 means that ARGS selects none of a kind.
test: .venv/dev.installed  ## Run the tests: on the CPU, then on a real or simulated GPU
	$(PYTEST) $(ARGS) || [ $$? = 5 ]
	$(PYTEST) $(ARGS) -m "gpu and not full" || [ $$? = 5 ]

torch-oldest: TORCH := torch==2.11.*
torch-newest: TORCH := torch
torch-oldest torch-newest: ARGS := $(addprefix tests/,engine checks cluster compatibility gpu)
torch-oldest torch-newest: .venv/dev.installed  ## Run the engine's tests on that PyTorch
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/$@
	$(BIN)/uv pip install --quiet --upgrade --python .venv/$@ --editable ".[dev]" "$(TORCH)"
	.venv/$@/bin/python -c "import torch; print('PyTorch', torch.__version__)"
	$(MAKE) test BIN=.venv/$@/bin ARGS="$(ARGS)"

lint: .venv/dev.installed  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

acceptance: .venv/dev.installed  ## Train every recipe in full, against its stated targets
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-2} $(BIN)/pytest -m full -s --timeout=3600 --durations=0 $(ARGS)

chaos: .venv/dev.installed  ## Kill runs at 200 random moments, and stop 200 combinations of features
	SAMESTEP_CHAOS_ROUNDS=200 $(PYTEST) -v tests/cluster/test_chaos.py
	SAMESTEP_COMBINATIONS=200 $(PYTEST) -v tests/cluster/test_combinations.py
	SAMESTEP_COMBINATIONS=200 $(PYTEST) -v tests/cluster/test_combinations.py -m gpu

bench: .venv/bench.installed  ## Measure samestep beside its peers, on the CPU
	$(BIN)/python -m benchmarks $(ARGS)

gpu: .venv/dev.installed .venv/bench.installed  ## Run the GPU tests, then measure each recipe
	$(BIN)/python -m benchmarks.gpu $(ARGS)

docs: .venv/dev.installed  ## Write docs/settings.md and docs/api.md from the code
	$(BIN)/python docs/generate_settings.py > docs/settings.md
	$(BIN)/python docs/generate_api.py > docs/api.md

site: $(BIN)/zensical  ## Build the manual into build/site
	rm -rf build/site
	$(BIN)/python docs/build_site.py build/site
	@echo "To read it at http://127.0.0.1:8000, run: $(PYTHON) -m http.server -b 127.0.0.1 -d build/site"

# The site needs nothing else, and so no PyTorch.
$(BIN)/zensical: | $(BIN)/python
	$(BIN)/python -m pip install --quiet zensical

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv. With PyTorch, the first time takes some minutes."
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
