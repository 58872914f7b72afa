PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/examples
	$(BIN)/python -m experiments.nile
	$(BIN)/python -m experiments.paper_figures

test: .venv/test
	MPLBACKEND=agg $(BIN)/pytest -q

lint: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m experiments.benchmarks.simulation
	$(BIN)/python -m experiments.benchmarks.modes
	$(BIN)/python -m experiments.large_simulation

# Installs the package and one extra, at the tested versions.
.venv/examples .venv/test .venv/bench: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(@F)]"
	touch $@
