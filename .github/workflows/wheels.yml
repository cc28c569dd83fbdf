# Builds the wheels of a tag, and keeps them with the run. It publishes nothing.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheels
      - name: Allow the namespace in which libibverbs is hidden
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-install ARGS="--wheel python3.11 --built $(ls dist/*-cp311-*.whl)"
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ runner.arch }}
          path: dist/
          if-no-files-found: error
