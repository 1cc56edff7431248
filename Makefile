PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
NATIVE := CMakeLists.txt $(wildcard cmake/* csrc/*.cpp csrc/*/*)

BUILD := PYTHONPATH=$(abspath $(VENV))/headers $(PIP) install -q --no-build-isolation

.PHONY: demo test bench lint build sanitize cross gpu-check install-check

demo: build
	$(BIN)/python -m softleap demo

test: build
	$(BIN)/python -m pytest

bench: build $(VENV)/.bench
	@# DeepSpeed looks for ninja on the path.
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest bench

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find bench csrc tests -name '*.[ch]pp' -o -name '*.cu')
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The native tests under AddressSanitizer and UBSan. Linux and GCC.
sanitize: build
	$(BUILD) --no-deps --upgrade --target $(VENV)/sanitized . \
		--config-settings=build-dir=$(VENV)/sanitized-build \
		--config-settings=cmake.define.SOFTLEAP_SANITIZE=ON --config-settings=install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 SOFTLEAP_SANITIZED=$(VENV)/sanitized \
		$(BIN)/python -m pytest -p sanitized --capture=sys tests/kernels

# NEON, and an x86-64 without AVX, under emulation. Needs g++-aarch64-linux-gnu and qemu-user.
cross: build
	PYTHONPATH=$(abspath $(VENV))/headers $(BIN)/cmake -S tests/cross -B $(VENV)/aarch64 \
		-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE=$(abspath $(BIN))/python
	$(BIN)/cmake --build $(VENV)/aarch64
	SOFTLEAP_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu $(VENV)/aarch64/runner" \
		SOFTLEAP_RUNNER_ISA=neon \
		$(BIN)/python -m pytest -m cross tests/cross

# Needs a GPU, and the CUDA toolkit's compute-sanitizer. Without torch's caching allocator, that
# sees where each tensor ends. NVIDIA's bindings probe for newer driver calls, which is no fault.
gpu-check: build
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(BIN)/python -m softleap info
	$(BIN)/python -m pytest tests/cuda tests/contract
	for tool in memcheck racecheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=softleap --report-api-errors no \
			$(BIN)/python -m pytest tests/cuda/test_kernels.py || exit; \
	done
	$(BIN)/python -m pytest bench/test_cuda.py

# Installs the committed tree in each supported way, and runs the demo from another folder.
install-check:
	PYTHON=$(PYTHON) tests/install_check.sh

build: $(VENV)/.built

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -q -r requirements-dev.txt
	@# A lasting build environment makes rebuilds incremental. Only pythran's headers are used.
	$(PIP) install -q scikit-build-core pybind11 cmake ninja
	$(PIP) install -q --no-deps --upgrade --target $(VENV)/headers $$(grep -o 'pythran==[0-9.]*' pyproject.toml)
	rm -r $(VENV)/headers/*.dist-info  # or pip reports its missing dependencies
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(NATIVE)
	$(BUILD) --config-settings=build-dir=$(VENV)/build -e '.[$(EXTRAS)]'
	touch $@

$(VENV)/.bench: $(VENV)/.tools pyproject.toml
	$(PIP) install -q $$($(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['bench'])")
	touch $@
