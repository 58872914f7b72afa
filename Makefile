PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint installs bench

demo: .venv/examples
	$(BIN)/python -m experiments.nile
	$(BIN)/python -m experiments.paper_figures

test: .venv/test
	MPLBACKEND=agg OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs the README's example outside the checkout, from a wheel and from a git URL.
installs: .venv/test
	$(BIN)/python tests/installs.py

bench: .venv/bench .venv/particles
	$(BIN)/python -m experiments.benchmarks.simulation
	$(BIN)/python -m experiments.benchmarks.modes
	$(BIN)/python -m experiments.benchmarks.log_z --particles-python .venv/particles/bin/python
	$(BIN)/python -m experiments.benchmarks.scaling
	$(BIN)/python -m experiments.benchmarks.mppi
	$(BIN)/python -m experiments.benchmarks.training
	$(BIN)/python -m experiments.benchmarks.mcmc
	$(BIN)/python -m experiments.benchmarks.kalman
	$(BIN)/python -m experiments.benchmarks.features
	$(BIN)/python -m experiments.benchmarks.processes
	$(BIN)/python -m experiments.large_simulation

# Installs the package and one extra, at the tested versions.
.venv/examples .venv/test .venv/bench: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(@F)]"
	touch $@

# This peer needs NumPy 1, which JAX does not accept.
.venv/particles:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet particles==0.4
