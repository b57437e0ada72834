name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      # The compile-error snapshots hold this version's wording.
      - run: rustup toolchain install 1.95.0 --component rustfmt,clippy && rustup default 1.95.0
      - uses: mamba-org/setup-micromamba@v2
      - run: PATH="$(dirname "$MAMBA_EXE"):$PATH" .ci/run

  # conda-forge, where .ci/run gets its brokers, has no 4.3.
  rabbitmq-4-3:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      DLX_RETRY_TEST_VERSION: 4.3.5
      # Naming the image rules out a quiet fall back to another broker.
      DLX_RETRY_TEST_IMAGE: rabbitmq:4.3.5-management
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - run: docker pull --quiet "$DLX_RETRY_TEST_IMAGE"
      - run: cargo test --workspace --locked --no-fail-fast --lib --test broker --test whole_process --test cli

  minimum-rust:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.91.0 --profile minimal
      - run: cargo +1.91.0 check --package dlx-retry --package dlx-retry-cli --all-features --locked

  benchmark-builds:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: cargo clippy --manifest-path bench/Cargo.toml --all-targets -- -D warnings
