# Needs only Python 3.10+ and make. Each target installs what it uses into .venv; see docs/contributing.md.

PYTHON ?= python3
PYTEST_ARGS ?=
BENCH_ARGS ?=

BIN := .venv/bin
# One empty file for each set of dependencies, so that it is installed again only when pyproject.toml is newer.
INSTALLED := .venv/installed

CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || { \
	found=$$($(PYTHON) --version 2>&1) || found="not a working Python"; \
	echo "Rollbook needs Python 3.10 or newer, and '$(PYTHON)' is $$found." \
		"Name another, for example: make $(MAKECMDGOALS) PYTHON=python3.11" >&2; \
	exit 1; }

export PATH := $(CURDIR)/.tools/bin:$(PATH)
# The tests start many processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# The quick tests make and sync many small files, which is faster in memory. The integration tests use the disk.
QUICK_TMPDIR = $(or $(TMPDIR),$(shell df -Pk /dev/shm 2>/dev/null | awk 'NR == 2 && $$4 > 4e6 { print "/dev/shm" }'),/tmp)

.PHONY: help demo test lint protos check-protos bench integration install-all
# Two pips must not write to one environment at once.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: $(INSTALLED)-base ## Train on Taxi, record it, and read it back
	$(BIN)/rollbook demo

test: $(INSTALLED)-test ## Run the quick tests, which need no outside program or heavy library
	TMPDIR="$(QUICK_TMPDIR)" $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal \
		-o tmp_path_retention_count=1 --ignore tests/integration $(PYTEST_ARGS)

lint: $(INSTALLED)-test $(INSTALLED)-lint ## Run ruff on all code, and check the imports and types of the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/check_imports.py
	$(BIN)/mypy

protos: ## Regenerate client/rollbook/v1 from protos/
	@$(CHECK_PYTHON)
	$(PYTHON) scripts/generate_protos.py

check-protos: ## Fail if client/rollbook/v1 is not what protos/ generates
	@$(CHECK_PYTHON)
	$(PYTHON) scripts/generate_protos.py --check

bench: $(INSTALLED)-test ## Run the benchmarks
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

integration: $(INSTALLED)-test $(INSTALLED)-integration ## Run the slow tests, and those that need outside programs or heavy libraries
	$(BIN)/pytest tests/integration $(PYTEST_ARGS)

install-all: $(INSTALLED)-test $(INSTALLED)-lint $(INSTALLED)-integration ## Install every extra

# pip is the last thing that venv writes, so an environment that was left half made is made again.
$(BIN)/pip:
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv

$(INSTALLED)-base: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(INSTALLED)-test $(INSTALLED)-lint: $(INSTALLED)-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ $(INSTALLED)-base

# torch goes first, at the tested release, or Stable-Baselines3 would pull in the newest one. TensorFlow only
# writes event files for the tests, and stays apart because TensorBoard would import it. rliable stays apart because its
# release of arch does not load with pandas 3; it takes NumPy, SciPy and the rest from .venv.
$(INSTALLED)-integration: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --upgrade --target .tools/tensorflow tensorflow-cpu & \
	$(BIN)/python -m pip install --quiet torch==2.13.0 && \
	$(BIN)/python -m pip install --quiet --editable '.[integration]' && \
	$(BIN)/python -m pip install --quiet --no-deps flax gymnax tianshou && \
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --no-compile --target .tools/rliable \
		rliable==1.2.0 arch==7.2.0 'pandas<3' patsy pytz 'statsmodels<0.16'; \
	status=$$?; wait $$! && exit $$status
	@touch $@ $(INSTALLED)-base
