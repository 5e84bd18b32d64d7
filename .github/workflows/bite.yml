name: Each patch on what it needs

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  bite:
    runs-on: ubuntu-latest
    timeout-minutes: 330
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Results are kept by content, so only the patches that a change reaches run.
      - uses: actions/cache/restore@v4
        with:
          path: ~/.cache/torch-patches/bite
          key: bite-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: bite-
      - run: make test-bite
        timeout-minutes: 300
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: ~/.cache/torch-patches/bite
          key: bite-${{ github.run_id }}-${{ github.run_attempt }}
