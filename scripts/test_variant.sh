#!/usr/bin/env bash
# Builds the library with AddressSanitizer or for aarch64, under build/VARIANT, and runs tests on it.
# Usage: test_variant.sh asan|aarch64 [PYTEST_ARGUMENT...]
set -euo pipefail
export FERRULE_VARIANT=$1
case $1 in
asan)
    export RUSTC_WORKSPACE_WRAPPER=$PWD/scripts/rustc_with_asan.sh
    suites=(abi mpi mtl device_memory pressure)
    ;;
aarch64)
    export RUSTC=$FERRULE_CACHE/rust-aarch64/bin/rustc CARGO_TARGET_DIR=$CARGO_TARGET_DIR/aarch64
    export CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    cargo test --locked --lib --no-run
    suites=(abi)
    ;;
esac

# The tests' profile also checks for overflow and keeps debug assertions.
cargo build --locked --lib --profile test
lib=build/$1/lib
install -D "$CARGO_TARGET_DIR/${CARGO_BUILD_TARGET:-}/debug/libferrule.so" "$lib/libferrule.so.1"
mkdir -p "$lib/ferrule/openmpi"
for link in libferrule.so ferrule/openmpi/mca_{btl,mtl,osc,coll}_ferrule.so; do ln -sfr "$lib/libferrule.so.1" "$lib/$link"; done

files=(c_tests/test_variants.py)
for suite in "${suites[@]}"; do files+=("c_tests/test_$suite.py"); done
"$FERRULE_CACHE/venv/bin/pytest" "${files[@]}" "${@:2}"
