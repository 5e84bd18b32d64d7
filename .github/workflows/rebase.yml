name: Rebase onto the newest torch

on:
  schedule:
    - cron: "43 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  rebase:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make setup
      - run: make test-rebase
        env:
          # Set this variable to PyTorch's nightly index to hear of conflicts early.
          UV_INDEX: ${{ vars.TORCH_INDEX }}
          GIT_COMMITTER_NAME: torch-patches
          GIT_COMMITTER_EMAIL: torch-patches@localhost
