# Every target sets up what it needs, in .venv. `make help` lists them.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
.NOTPARALLEL:

PYTHON ?= python3
VENV ?= .venv
# Installed unless $(PYTHON) already has a supported torch.
TORCH ?= torch==2.13.0
# Passed on to the target's script, or to pytest.
ARGS ?=

BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal
CXX_FILES = $(shell find csrc include examples tests benchmarks -regex '.*\.\(h\|cpp\|cuh?\)')
# An environment that borrows $(PYTHON)'s torch sees its other packages too, and needs their programs.
export PATH := $(BIN):$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$(PATH)

# Kernels that nothing here can run take minutes to compile, so they are left out unless asked for.
CUDA := $(or $(QUANTOPS_CUDA),$(if $(TORCH_CUDA_ARCH_LIST)$(shell nvidia-smi -L 2>/dev/null | grep ^GPU),AUTO,OFF))

# $(call pip_install,build folder,pip options): an incremental build that shows progress, and the log if it fails.
pip_install = mkdir -p $(1) && QUANTOPS_BUILD_DIR=$(1) $(BIN)/python -m pip install --verbose --no-build-isolation \
	--no-deps --force-reinstall $(2) . 2>&1 | tee $(1)/pip.log \
	| grep --line-buffered -E '^ *(\[[0-9]+/|(-- )?quantops:|Successfully installed)' || { tail -n 100 $(1)/pip.log; false; }

.PHONY: help install demo test test-portable test-interop test-models test-pre-hopper test-aarch64 test-release \
	benchmark lint format wheel sanitize-cpu sanitize-gpu clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18

install: $(VENV)/build.installed ## Build for this machine and install into .venv
	@export QUANTOPS_CUDA=$(CUDA); $(call pip_install,build/dev)

demo: install ## Run an MLP's activation and quantization steps on real activations
	$(BIN)/python examples/demo.py $(ARGS)

test: install $(VENV)/test.installed ## Run the tests, on CPU and on the GPU if there is one
	$(PYTEST) -m 'not interop' $(ARGS)

test-portable: install $(VENV)/test.installed ## Test the CPU loops that do without AVX-512, and without AVX2
	for loops in avx2 portable; do \
		QUANTOPS_CPU=$$loops $(PYTEST) --device cpu tests/operators tests/test_kernel_shapes.py $(ARGS) || exit; \
	done

test-interop: install $(VENV)/test.installed $(VENV)/interop.installed ## Compare with other libraries on a real model (downloads it)
	$(PYTEST) -m interop $(ARGS)

test-models: install $(VENV)/test.installed $(VENV)/interop.installed ## Check a tiny model of each causal family in transformers
	for sweep in models loading fusion; do $(BIN)/python -m tools.sweep_$$sweep $(ARGS) || exit; done

test-pre-hopper: install $(VENV)/test.installed ## Run the code for sm_75 and sm_80 on a newer GPU
	$(BIN)/python -m tools.test_pre_hopper $(ARGS)

test-aarch64: $(VENV)/build.installed $(VENV)/release.installed ## Cross-compile for aarch64, and test under qemu
	$(BIN)/python -m tools.test_aarch64 $(ARGS)

test-release: $(VENV)/release.installed ## Test the wheel in dist/ under each torch minor
	$(BIN)/python -m tools.test_release $(ARGS)

benchmark: install $(VENV)/test.installed ## Time the operators beside their peers
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/lint.installed $(VENV)/test.installed ## Check style and types
	ruff check
	ruff format --check
	mypy
	@clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/lint.installed ## Reformat the Python and C++ sources
	ruff check --select I --fix
	ruff format
	@clang-format -i $(CXX_FILES)

wheel: $(VENV)/release.installed ## Build the release wheels and the sdist into dist/
	$(BIN)/python -m tools.release $(ARGS)

# libstdc++ is preloaded for ASan to find __cxa_throw. Python and torch keep memory until exit, so leaks are not reported.
sanitize-cpu: $(VENV)/build.installed $(VENV)/test.installed ## Run the CPU back end and the binding under ASan and UBSan
	@export QUANTOPS_CUDA=OFF QUANTOPS_SANITIZE=ON; $(call pip_install,build/sanitize,--upgrade --target build/sanitize/site)
	export PYTHONPATH=$(abspath build/sanitize/site) ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1; \
	runtime="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"; \
	for loops in "" avx2 portable; do \
		QUANTOPS_CPU=$$loops LD_PRELOAD=$$runtime $(PYTEST) --capture=sys --device cpu -m sanitize $(ARGS) || exit; \
	done

sanitize-gpu: install $(VENV)/test.installed ## Run every kernel shape under compute-sanitizer's four tools
	$(BIN)/python -m tools.sanitize_gpu $(ARGS)

clean: ## Remove what was built, but keep .venv
	rm -rf build dist *.egg-info quantops/lib quantops/*.so

$(VENV)/torch.installed:
	$(PYTHON) -m tools.create_environment $(VENV) '$(TORCH)'
	@touch $@

$(VENV)/%.installed: tools/requirements/%.txt | $(VENV)/torch.installed
	$(BIN)/python -m pip install --quiet --requirement $<
	@touch $@
