PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := pytest -n auto --dist worksteal

.PHONY: demo test test-all lint bench docs

demo: $(VENV)/.has-core
	$(BIN)/cleanstop demo

test: PYTEST += -m "not slow"
test-all: PYTEST += --full
test test-all: $(VENV)/.has-test
ifdef COVERAGE
	$(BIN)/coverage erase
	$(BIN)/coverage run -m $(PYTEST) $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report
else
	$(BIN)/python -m $(PYTEST) $(ARGS)
endif

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict --platform linux src
	$(BIN)/mypy --strict --platform darwin src
	$(BIN)/mypy --strict --platform win32 src

docs: $(VENV)/.has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.outage
	$(BIN)/python -m benchmarks.hedging
	$(BIN)/python -m benchmarks.adaptive

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "cleanstop needs Python 3.11 or later. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: TARGET := .
$(VENV)/.has-test: TARGET := .[test]
$(VENV)/.has-lint: TARGET := .[test,lint]
$(VENV)/.has-bench: TARGET := .[bench]
$(VENV)/.has-docs: TARGET := .[docs]
$(VENV)/.has-bench $(VENV)/.has-core $(VENV)/.has-docs $(VENV)/.has-test $(VENV)/.has-lint: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '$(TARGET)'
	@touch $@
