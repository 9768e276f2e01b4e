# Tests on Linux and Windows. On a tag, the artifact `wheels` has the wheels for every machine. Nothing is published.
name: CI

on:
  push:
    branches: [main]
    tags: ["v[0-9]*", "[0-9]*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      # .ci/run needs Debian 12.
      image: python:3.11-bookworm
      # The tests kill processes, and something must reap the orphans.
      # Wine runs without address randomization, which the default seccomp profile forbids.
      options: --init --security-opt seccomp=unconfined
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      # The runner's home directory belongs to another user, so multidiff would not trust a cache in it.
      - run: HOME=/root .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: |
          version=$(sed -n 's/^__version__ = "\(.*\)"$/\1/p' multidiff/runtime/version.py)
          if [ "${GITHUB_REF_NAME#v}" != "$version" ]; then
            echo "::error::the tag is $GITHUB_REF_NAME, but the version is $version"
            exit 1
          fi
      - name: Build for every machine
        if: github.ref_type == 'tag'
        run: scripts/wheels dist
      - name: Build for the tests on Windows
        if: github.ref_type != 'tag'
        run: scripts/wheels dist win_amd64
      - uses: actions/upload-artifact@v6
        with:
          name: wheels
          path: dist
          if-no-files-found: error

  # The core is compiled only on Linux, so this tests the wheels.
  windows:
    needs: wheels
    runs-on: windows-2025
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          name: wheels
          path: dist
      - name: Install the wheels, and lay out the tests
        shell: bash
        run: |
          python -m pip install dist/win_amd64/*.whl hypothesis lz4 msgpack pytest
          PYTHON=python scripts/lay_out_portable_tests dist/win_amd64 "$RUNNER_TEMP/portable"
      - name: Run the portable tests
        working-directory: ${{ runner.temp }}/portable
        env:
          PYTHONPATH: ${{ runner.temp }}\portable
        run: python -m pytest --quiet -p tests.windows.portable
