name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  each-push:
    if: github.event_name == 'push' || github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # gcc's TSan cannot map its shadow under a wider randomization of addresses.
      - run: sudo sysctl vm.mmap_rnd_bits=28
      - run: .ci/run

  nightly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix: # a job each, because a runner's disk holds one PyTorch
        parts: [ci long-python long-interposer, release fuzzers, variants aarch64, python-asan, mutants, loaders, oldest-pytorch, oldest-install, newest-pytorch]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo sysctl vm.mmap_rnd_bits=28
      - run: scripts/test-all ${{ matrix.parts }}

  newest-packages:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo sysctl vm.mmap_rnd_bits=28
      - run: scripts/lock && .ci/run
