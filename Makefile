PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet
# The newest torch for Linux brings gigabytes of CUDA, so the tested one stays. `TORCH=torch` takes the newest.
TORCH ?= $(shell grep '^torch==' constraints.txt)
FRESH = build/$@/bin/python
FRESH_INSTALL = $(PYTHON) -m venv --clear build/$@ && $(FRESH) -m pip install --quiet
STRICTLY = OMP_NUM_THREADS=1 $(FRESH) -I -W error
BUT_TORCH := import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	print(*(name for name in project['dependencies'] if not name.startswith(('torch', 'pytorch', 'pyro', 'chirho'))))

.PHONY: demo test examples lint pandas2 newest newest-without-torch benchmark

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

pandas2:
	$(FRESH_INSTALL) . '$(TORCH)' 'pandas==2.*'
	$(STRICTLY) .ci/first_example.py

newest:
	$(FRESH_INSTALL) . '$(TORCH)'
	$(STRICTLY) .ci/first_example.py

newest-without-torch:
	$(FRESH_INSTALL) --no-deps .
	$(FRESH) -c "$(BUT_TORCH)" | xargs $(FRESH) -m pip install --quiet --no-warn-conflicts
	$(STRICTLY) .ci/without_torch.py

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
