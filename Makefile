PYTHON ?= python3
VENV ?= .venv
# Extra pip requirements, such as torch==2.15.0.
PINS ?=
INSTALL ?= $(VENV)/bin/pip install
# Each test worker holds a CUDA context, which takes GPU memory.
WORKERS ?= 8

.PHONY: demo test test-all lint bench figures

demo: $(VENV)/installed
	$(VENV)/bin/python examples/train_gpt.py

test: $(VENV)/installed
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses $(WORKERS) -m 'not slow'

test-all: $(VENV)/installed
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses $(WORKERS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/installed
	$(VENV)/bin/backburn bench

figures: $(VENV)/installed
	$(VENV)/bin/python benchmarks/figures.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(PINS) --editable '.[test,lint]'
	touch $@
