PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet
TESTED_TORCH := $(shell grep '^torch==' constraints.txt)
FRESH = build/$@/bin/python
FRESH_INSTALL = $(PYTHON) -m venv --clear build/$@ && $(FRESH) -m pip install --quiet
STRICTLY = OMP_NUM_THREADS=1 $(FRESH) -I -W error

.PHONY: demo test examples lint generated pandas2 newest benchmark

demo: .venv/installed
	$(BIN)/chirho-mediation example

test: .venv/installed-dev
	$(PYTEST) -m 'not example'

examples: .venv/installed-dev
	$(PYTEST) -m example
	$(PYTEST) --nbmake notebooks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

generated: .venv/installed-dev
	$(BIN)/python -m scripts.generate

pandas2:
	$(FRESH_INSTALL) . '$(TESTED_TORCH)' 'pandas==2.*'
	$(STRICTLY) .ci/first_example.py
	rm -rf build/$@

newest:
	$(FRESH_INSTALL) .
	$(STRICTLY) .ci/first_example.py
	rm -rf build/$@

benchmark: .venv/installed-dev
	$(INSTALL) '.[peers]'
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.ordinary
	$(BIN)/python -m benchmarks.screen
	$(BIN)/python -m benchmarks.wide
	$(BIN)/python -m benchmarks.flexible
	$(BIN)/python -m benchmarks.survival
	$(BIN)/python -m benchmarks.latent
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.graphs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
