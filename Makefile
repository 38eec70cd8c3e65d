# Each target sets up what it needs in .venv. It takes Python 3.10 or later and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
OTHER_BACKENDS := from importlib.util import find_spec; \
	print(*[name for name in ("jax", "tensorflow") if find_spec(name) and find_spec("keras")])
SOURCES := setup.py pyproject.toml $(shell find cyops -name '*.pyx' -o -name '*.pxd' -o -name '*.h')

.PHONY: example test test-slow lint docs perf sanitize

example: .venv/built
	$(BIN)/python examples/quickstart.py

test: .venv/built .venv/with-test
	$(PYTEST) -m 'not slow'
	repeats=$$($(BIN)/python tests/support/repeats.py) && for repeat in $$repeats; do \
	echo "== $$repeat"; CYOPS_ISA=$${repeat%:*} $(PYTEST) -m "$${repeat#*:} and not slow" || exit; done
	backends=$$($(BIN)/python -c '$(OTHER_BACKENDS)') && for backend in $$backends; do \
	echo "== Keras on $$backend"; KERAS_BACKEND=$$backend $(PYTEST) tests/keras_models || exit; done

test-slow: .venv/built .venv/with-test
	$(PYTEST) -m slow

lint: .venv/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PATH=$(BIN):$$PATH cython-lint cyops
	$(BIN)/mypy

docs: .venv/built .venv/with-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	@echo "The manual starts at build/site/README.html"

perf: .venv/built
	$(BIN)/python -m perf

sanitize:
	PYTHON=$(PYTHON) .ci/platforms sanitizers

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'

.venv/built: $(SOURCES) | $(BIN)/python
	@echo "Compiling the kernels, a minute or two"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --group $*
	touch $@
