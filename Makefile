# Every target creates .venv and installs what it needs. See docs/development.md.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
# Builds in build/ with the tools in .venv, so that only what changed is compiled again.
export PATH := $(CURDIR)/$(BIN):$(PATH)
INSTALL := $(PIP) install --no-build-isolation -Cbuild-dir=build
MARKS = not heavy and not cuda
DURATION = 600
CYTHON = $(shell find wire coordinator transports src csrc -name '*.pyx' -o -name '*.pxd')
NATIVE = $(shell find csrc transports examples perf tests/native -name '*.[ch]pp' -o -name '*.h')

.PHONY: test test-all test-install lint soak demo bench sanitize fuzz format pins install clean

# The packages come first, since the build leaves rdma:// out if it finds no libibverbs. Where they
# cannot be had, the RDMA test says so.
test:
	@ci/softroce-packages --install || true
	@ci/install-tools || true
	@$(MAKE) --no-print-directory lint
	$(BIN)/pytest -rfEs -n 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

test-all: .venv/torch install-test-all
	@$(MAKE) --no-print-directory test MARKS="not cuda"

test-install:
	ci/without-libibverbs $(PYTHON) ci/check_installs.py $(ARGS)

lint: .venv/torch install-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo cython-lint && $(BIN)/cython-lint $(CYTHON)
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy -p stepwire
	$(BIN)/mypy examples ci perf

soak: install-test
	$(BIN)/python -m tests.hardening.soak $(ARGS)

demo: install-demo
	$(BIN)/python examples/movielens.py $(ARGS)

bench: .venv/torch install-bench
	$(BIN)/pytest perf $(ARGS)

# These two build in .hardening/, with clang. See docs/hardening.md.
sanitize:
	ci/hardening-build cryptography grpcio hypothesis pandas pytest pytest-timeout pytest-xdist \
		safetensors torch==2.13.0 trustme
	ci/sanitize $(DURATION) $(ARGS)

fuzz:
	ci/hardening-build atheris pytest
	ci/fuzz $(DURATION) $(ARGS)

format: .venv/torch install-test
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

pins: install-test
	$(BIN)/python -m tests.pins.surface

install: .venv/tools
	$(INSTALL) .

# The release that stepwire.torch is tested on, and that two of the benchmark's peers run on.
.venv/torch: | .venv/tools
	$(PIP) install torch==2.13.0
	touch $@

install-%: .venv/tools
	$(INSTALL) ".[$*]"

# pyspark has no wheel, and the setuptools that comes with Python 3.11 cannot build one.
.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install "pip>=23.1" "setuptools>=70.1" cmake ninja
	$(BIN)/python -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' \
		> $@.txt
	$(PIP) install -r $@.txt
	touch $@

clean:
	rm -rf .venv build .hardening
