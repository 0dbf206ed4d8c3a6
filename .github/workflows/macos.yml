name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-26
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - name: Install the Metal compiler
        run: xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Test, with the conformance table on NEON and Metal
        run: cargo test --workspace --locked
      - name: Hold every family to its oracle on Metal
        run: "cargo test --workspace --locked --test models -- parity:: heads::"
        env:
          EMELEX_TEST_MLX: "1"
      - name: Install, move the binary and check it
        run: |
          cargo install --locked --path . --root "$RUNNER_TEMP/install"
          mv "$RUNNER_TEMP/install/bin/emelex" "$RUNNER_TEMP/moved"
          "$RUNNER_TEMP/moved" doctor
