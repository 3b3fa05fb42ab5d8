#!/usr/bin/env bash
# Runs each fuzz target under libFuzzer and AddressSanitizer.  Usage: fuzz.sh SECONDS [PART_OF_A_NAME]
set -euo pipefail
archives=(/usr/lib/llvm-*/lib/libFuzzer.a)
coverage=(-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=3,inline-8bit-counters,pc-table,trace-compares})
tests=$(RUSTC_WORKSPACE_WRAPPER=$PWD/scripts/rustc_with_asan.sh \
    cargo rustc --locked --lib --profile test --message-format json-render-diagnostics -- \
    --cfg fuzzing "${coverage[@]}" -Clink-arg={"${archives[0]}",-lstdc++} |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')

targets=$("$tests" --list | sed -n "s/^\(.*::fuzz_.*${2:-}.*\): test$/\1/p")
[[ $targets ]] || { echo "fuzz: no target has \"${2:-}\" in its name" >&2; exit 1; }
failed=0
for target in $targets; do
    name=${target##*::}
    corpus=$FERRULE_CACHE/corpus/$name log=build/fuzz/$name.log
    mkdir -p "$corpus" build/fuzz
    arguments="-max_total_time=$1 -max_len=1024 -len_control=0 -print_funcs=0 -artifact_prefix=build/fuzz/$name- ${corpus@Q}"
    # The tests leak their buffers on purpose. A target that hangs is aborted, which makes libFuzzer save its input.
    if FERRULE_FUZZ_ARGUMENTS=$arguments ASAN_OPTIONS=detect_leaks=0 \
        timeout -s ABRT $(($1 + 120)) "$tests" --exact "$target" --nocapture &>"$log"; then
        echo "$name: $(grep -o '^#[0-9]*.DONE.*' "$log")"
    else
        grep -v '^#[0-9]' "$log" | tail -n 60
        echo "$name: FAILED; see $log"
        failed=1
    fi
done
exit $failed
