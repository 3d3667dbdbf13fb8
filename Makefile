# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
# More requirements, such as jax==0.10.2.
PINS ?=

# The tests start many Pythons. Where a container turns bytecode off, each would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

bin := $(VENV)/bin
pytest := $(bin)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
installed := $(VENV)/.installed
native := CMakeLists.txt $(shell find bnnjax/cpu -name '*.cc' -o -name '*.h')
# The GPU kernels are written against jax 0.11.2, so only a jax that runs them can check their types.
skip_gpu_on_old_jax := import jax; \
  print("--exclude pallas/gpu --follow-imports silent" * (jax.__version_info__ < (0, 11, 2)))

.PHONY: demo test test-slow lint bench bench-big
.PHONY: check-cpu check-gpu check-tpu check-install check-release

demo: $(installed)
	$(bin)/python examples/digits.py

test: $(installed)
	$(pytest) -m 'not slow'

test-slow: $(installed)
	$(pytest) -m slow $(ARGS)

lint: $(installed)
	$(bin)/ruff check .
	$(bin)/ruff format --check .
	$(bin)/mypy $$($(bin)/python -c '$(skip_gpu_on_old_jax)')

bench: $(installed)
	$(bin)/python -m bench.cpu $(ARGS)
	$(bin)/python -m bench.search

bench-big: $(installed)
	$(bin)/python -m bench.big

check-cpu: $(installed)
	PYTHON=$(bin)/python .ci/$@ $(ARGS)

# These need Python 3.12 or later. The variable lets pyenv's shim find one.
check-gpu check-tpu: PYTHON = $(or $(shell PYENV_VERSION=3.12 python3.12 -c \
  'import sys; print(sys.executable)' 2>/dev/null),python3)

check-gpu check-tpu check-install:
	PYTHON=$(PYTHON) .ci/$@ $(ARGS)

# What rarely breaks, and so is not part of .ci/run.
check-release: $(installed)
	PYTHON=$(PYTHON) .ci/check-install --release
	$(MAKE) test-slow
	$(MAKE) check-cpu ARGS=--release
	$(MAKE) test test-slow VENV=.venv-0.10.2 PINS='jax==0.10.2 jaxlib==0.10.2'
	$(bin)/python checks/soak.py
	$(MAKE) check-gpu ARGS=--release

$(installed): pyproject.toml bnnjax/__init__.py $(native)
	$(PYTHON) -m venv $(VENV)
	BNNJAX_REQUIRE_NATIVE=1 $(bin)/pip install --quiet --no-compile --editable '.[test,lint,bench]' $(PINS)
	touch $@
