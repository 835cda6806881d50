# Every target sets up what it needs. For another interpreter: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS := constraints.txt
TYPED := build/typed
# These variables can pin OpenBLAS to slower kernels, which would distort the timings.
TIMED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python

.PHONY: demo test quick oldest installs lint docs notebooks bench width intervals

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/emzoo select gaussian faithful -k 1..3 --covariance full,tied --report build/faithful.html
	$(BIN)/emzoo compare poisson earthquakes -k 2 --methods em,vb,svi,gibbs --report build/earthquakes.html
	@echo "The figures are in build/faithful.html and build/earthquakes.html"

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(ONLY)

quick: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m "not slow" $(ONLY)

# The demo and the tests, with each lower bound of pyproject.toml but torch's as a pin. ONLY=... picks tests.
oldest:
	mkdir -p build
	grep -oE '"[][a-z,-]+>=[0-9.]+' pyproject.toml | grep -vE "torch|setuptools" \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' | cat constraints.txt - > build/oldest.txt
	echo 'pyparsing<3.3' >> build/oldest.txt  # later ones warn from within the oldest matplotlib
	$(MAKE) test demo VENV=$(VENV)-oldest PINS=build/oldest.txt

installs:
	tools/installs.sh $(PYTHON)

# mypy and import-linter cannot follow the package-dir mapping, so they read links laid out as installed.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED) && mkdir -p $(TYPED)/emzoo
	ln -s "$(CURDIR)"/src/emzoo/* "$(CURDIR)/models" "$(CURDIR)/inference" $(TYPED)/emzoo
	MYPYPATH=$(TYPED) $(BIN)/mypy -p emzoo
	PYTHONPATH=$(TYPED) $(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed-docs
	rm -rf build/site
	$(BIN)/python -m sphinx -q -W -c docs/site . build/site
	@echo "Open build/site/index.html"

# Stores the outputs of the tutorials and the gallery. ONLY=... picks notebooks.
notebooks: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python tools/notebooks.py $(ONLY)

bench: $(VENV)/.installed-bench
	$(TIMED) benchmarks/jobs.py
	$(TIMED) benchmarks/speed.py
	$(TIMED) benchmarks/optima.py
	$(TIMED) benchmarks/samplers.py

# These two are long.
width intervals: $(VENV)/.installed-bench
	$(TIMED) benchmarks/$@.py

# Where the pinned torch has no wheel, the first command fails and the second takes another release.
$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	-$(BIN)/python -m pip install --no-deps -r constraints.txt
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c $(PINS) -e ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
