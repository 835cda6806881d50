# Every target sets up what it needs. For another interpreter: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TYPED := build/typed

.PHONY: demo test lint bench

demo: $(VENV)/.installed-dev
	$(BIN)/emzoo compare three-coin three-coin
	$(BIN)/emzoo compare gaussian exercise-9.3 -k 2

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

# mypy cannot follow the package-dir mapping of pyproject.toml, so it reads links laid out as installed.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED) && mkdir -p $(TYPED)/emzoo
	ln -s "$(CURDIR)"/src/emzoo/* "$(CURDIR)/models" "$(CURDIR)/inference" $(TYPED)/emzoo
	MYPYPATH=$(TYPED) $(BIN)/mypy -p emzoo
	$(BIN)/python tools/check_imports.py

# These variables can pin OpenBLAS to slower kernels, which would distort the timings.
bench: $(VENV)/.installed-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/speed.py
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/optima.py

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt -e ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
