name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # the upgrade test installs the previous release from git history
          persist-credentials: false
      - uses: actions/setup-python@v6
        id: python
        with:
          python-version-file: .python-version
      - name: Run .ci/run
        env:
          PYTHON: ${{ steps.python.outputs.python-path }}
        run: sudo --preserve-env=PYTHON .ci/run
