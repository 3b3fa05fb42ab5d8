#!/usr/bin/env bash
# Installs, builds, lints and runs the unit tests, side by side: the release build keeps only one core busy.
set -euo pipefail
scripts/setup.sh build
cargo fetch --locked -q
scripts/setup.sh "$1" &
setup=$!
make --no-print-directory all &
release=$!
trap wait EXIT
cargo test --locked --lib --no-run -q
wait $setup
make --no-print-directory lint
timeout 600 cargo test --locked --lib -q
wait $release
