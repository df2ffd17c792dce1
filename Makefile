# Each target sets up what it needs in a virtual environment. Choose the interpreter with PYTHON=...
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in three sentences why the sky is blue.
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist loadfile --durations 10
BIN := $(VENV)/bin

.PHONY: demo check test lint

demo: $(VENV)/.hf
	$(BIN)/graphcomp generate "$(MODEL)" "$(PROMPT)"

check: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_ARGS) -m quick

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(if $(PYTHON),,$(error graphcomp needs Python 3.11 or later. Install it, or pass PYTHON=/path/to/python))
	$(PYTHON) -m venv $(VENV)

# The file's name is the extra that has been installed.
$(VENV)/.hf $(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$(subst .,,$(@F))]'
	touch $@
