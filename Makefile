PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
NATIVE := CMakeLists.txt $(wildcard cmake/* csrc/*.cpp csrc/*/*)

.PHONY: demo test bench lint build

demo: build
	$(BIN)/python -m softleap demo

test: build
	$(BIN)/python -m pytest

bench: build $(VENV)/.bench
	$(BIN)/python -m pytest bench

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find csrc tests -name '*.[ch]pp' -o -name '*.cu')
	$(BIN)/mypy

build: $(VENV)/.built

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -q -r requirements-dev.txt
	@# A lasting build environment makes rebuilds incremental. Only pythran's headers are used.
	$(PIP) install -q scikit-build-core pybind11 cmake ninja
	$(PIP) install -q --no-deps --upgrade --target $(VENV)/headers $$(grep -o 'pythran==[0-9.]*' pyproject.toml)
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(NATIVE)
	PYTHONPATH=$(abspath $(VENV))/headers $(PIP) install -q --no-build-isolation \
		--config-settings=build-dir=$(VENV)/build -e '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.tools pyproject.toml
	$(PIP) install -q $$($(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['bench'])")
	touch $@
