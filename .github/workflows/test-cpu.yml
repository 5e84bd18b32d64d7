name: Tests on CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
        # Apart, because a runner's disk does not hold two environments with torch.
        part: [newest, oldest, upstream]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/torch-patches
          key: slice-${{ matrix.part }}-${{ matrix.python }}-${{ hashFiles('requirements.txt', '.ci/run', 'tools/checks/upstream*.py') }}
      - run: .ci/run ${{ matrix.part }}
