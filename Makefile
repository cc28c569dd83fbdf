# Every target creates .venv and installs what it needs. See docs/internals/development.md.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
# Python compiles the few modules of torch and pandas that are used faster than pip compiles all.
PIP_INSTALL := $(PIP) install --no-compile
# Many images set this, and every process that a test starts would then compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
# Builds in build/ with the tools in .venv, so that only what changed is compiled again.
export PATH := $(CURDIR)/$(BIN):$(PATH)
BUILD := --no-build-isolation -Cbuild-dir=build
MAKEFLAGS += --no-print-directory
# What make runs two at a time must not pass that limit on to the builds that it starts.
OWN_JOBS := env -u MAKEFLAGS
MARKS = not heavy and not cuda
DURATION = 600
PYTHONS = 3.11 3.12 3.13 3.14
CYTHON = $(shell find wire coordinator transports src csrc -name '*.pyx' -o -name '*.pxd')
COMPILED = $(subst /,.,$(addprefix stepwire/,$(patsubst src/stepwire/%,%,\
	$(basename $(shell find wire coordinator transports src -name '*.pyi')))))
NATIVE = $(shell find cmake csrc wire coordinator transports examples perf tests -name '*.[ch]pp' -o -name '*.[ch]')

.PHONY: test test-all test-floors test-install system-packages pytest wheels docs lint lint-types lint-style \
	lint-when-idle soak demo bench sanitize fuzz format pins install dev-wheel clean

# The packages come first, since the build leaves rdma:// out if it finds no libibverbs.
test:
	@$(MAKE) -j2 system-packages .venv/tools
	@$(MAKE) install-test
	@$(MAKE) -j2 pytest lint-when-idle

# Where they cannot be had, the tests that need them say so.
system-packages:
	@ci/softroce-packages --install || true
	@ci/install-tools || true

pytest:
	$(OWN_JOBS) $(BIN)/pytest -rfEs -n 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

# The tests leave the cores idle for longer than the linters take.
lint-when-idle:
	@nice -n 19 $(MAKE) --output-sync lint-style lint-types

test-all:
	@$(MAKE) system-packages install-test-all
	@$(MAKE) test MARKS="not cuda"

# The environment is its own, and has the oldest release of each dependency. That torch has no
# build for the CPU alone on PyPI, and no TorchRec that we support.
FLOORS_PIP := .floors/bin/python -m pip --disable-pip-version-check --quiet
FLOORS_LACK := $(shell grep -rlE '^(import|from) (torchrec|paddle)' tests --include='test_*.py')
test-floors: system-packages
	$(PYTHON) -m venv .floors
	$(PYTHON) ci/floors.py > .floors/pins.txt
	$(PYTHON) ci/floors.py build > .floors/build-pins.txt
	$(FLOORS_PIP) install "pip>=26.3" cmake ninja
	$(FLOORS_PIP) install --no-compile -c .floors/pins.txt --build-constraint .floors/build-pins.txt \
		-Cbuild-dir=.floors/build ".[keras,test]" tensorflow$(if $(filter x86_64,$(shell uname -m)),-cpu)
	@$(MAKE) pytest BIN=.floors/bin MARKS="not cuda and (not heavy or keras)" \
		ARGS="$(FLOORS_LACK:%=--ignore=%) $(ARGS)"

test-install:
	ci/without-libibverbs $(PYTHON) ci/check_installs.py $(ARGS)

wheels:
	ci/build-wheels $(PYTHONS)

docs: install-docs
	$(BIN)/python -m tests.pins.reference
	$(BIN)/mkdocs build --strict --site-dir build/site

lint: install-test
	@$(MAKE) -j2 --output-sync lint-types lint-style

lint-types:
	$(BIN)/mypy -p stepwire
	$(BIN)/mypy examples ci cmake perf

lint-style:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo cython-lint && $(BIN)/cython-lint $(CYTHON)
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(NATIVE)
	@echo stubtest && $(BIN)/python -m mypy.stubtest --concise --mypy-config-file ci/stubtest.ini \
		--ignore-disjoint-bases --ignore-missing-stub --allowlist ci/stubtest-allowlist $(COMPILED)

soak: install-test
	$(BIN)/python -m tests.hardening.soak $(ARGS)

demo: install-demo
	$(BIN)/python examples/movielens.py $(ARGS)

bench: install-bench
	@ci/install-tools --bench || true
	@$(MAKE) .venv/paddle/installed || true
	$(BIN)/pytest perf $(ARGS)

# These two build in .hardening/, with clang. See docs/internals/hardening.md.
sanitize:
	ci/hardening-build cramjam cryptography greenlet grpcio hypothesis pandas pyarrow pytest \
		pytest-timeout pytest-xdist safetensors torch==2.13.0 trustme
	ci/sanitize $(DURATION) $(ARGS)

fuzz:
	ci/hardening-build atheris cramjam greenlet pyarrow pytest
	ci/fuzz $(DURATION) $(ARGS)

format: install-test
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

pins: install-test
	$(BIN)/python -m tests.pins.surface
	$(BIN)/python -m tests.pins.reference

install: .venv/tools
	$(PIP_INSTALL) $(BUILD) .

# The release that stepwire.torch is tested on, and that two of the benchmark's peers run on.
.venv/torch: ci/torchrec.txt | .venv/tools
	$(PIP_INSTALL) torch==2.13.0 $(TORCH_INDEX:%=--index-url %)
	$(PIP_INSTALL) --no-deps -r ci/torchrec.txt
	touch $@

# Where it has no wheel, the benchmark that needs it says so.
.venv/paddle/installed: ci/paddle-ps.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip --disable-pip-version-check --quiet install --no-compile -r $<
	touch $@

# pip uses one core, so it fetches an extra's packages while ours is compiled.
install-%: .venv/tools
	@$(MAKE) -j2 dev-wheel packages-$*
	$(PIP_INSTALL) --no-deps --force-reinstall build/dev-wheel/*.whl

dev-wheel:
	@rm -rf build/dev-wheel
	$(OWN_JOBS) $(PIP) wheel --no-deps $(BUILD) --wheel-dir build/dev-wheel .

# Conflicts go unreported, since TorchRec asks for the CUDA build of FBGEMM, and has the other.
packages-%:
	$(PIP_INSTALL) --only-deps --no-build-isolation --no-warn-conflicts ".[$*]"

# Left to itself, pip would choose a torch with CUDA.
packages-test packages-test-all packages-bench: .venv/torch

# The pip of Python 3.11 lacks --only-deps, and its setuptools cannot build pyspark, which has no wheel.
.venv/tools: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) "pip>=26.3" "setuptools>=70.1" cmake ninja
	$(BIN)/python -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' \
		> $@.txt
	$(PIP_INSTALL) -r $@.txt
	touch $@

clean:
	rm -rf .venv .floors build .hardening
