name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The soft-RoCE guest needs Debian, and the tests of several hosts make network namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size 2g
    steps:
      - uses: actions/checkout@v4
      - name: Install torch without CUDA, which the build on PyPI would bring
        run: make .venv/torch TORCH_INDEX=https://download.pytorch.org/whl/cpu
      - run: make test
        if: github.event_name != 'workflow_dispatch'
      - run: make test-all
        if: github.event_name == 'workflow_dispatch'

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        id: newest
        with:
          python-version: "3.x"
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow the namespace in which libibverbs is hidden
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-install ARGS="--wheel python3.11 --sdist python3.11 --git $NEWEST"
        env:
          NEWEST: ${{ steps.newest.outputs.python-path }}
