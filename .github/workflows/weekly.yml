name: weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        command: [sanitize address, sanitize thread, fuzz 300, versions]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Make room for two versions of PyTorch
        if: matrix.command == 'versions'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: tools/dev ${{ matrix.command }}
      - name: Keep the input that a fuzzer found
        if: failure() && startsWith(matrix.command, 'fuzz')
        uses: actions/upload-artifact@v4
        with:
          name: fuzz-inputs
          path: tests/fuzz/inputs
