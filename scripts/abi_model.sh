#!/usr/bin/env bash
# Builds a C library with the header's functions, types and constants, as abidiff cannot read them from Rust's.
# Usage: abi_model.sh HEADER OUTPUT
set -euo pipefail
header=$(realpath "$1")
output=$(realpath "$2")
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"
cp "$header" ferrule.h
gcc -fsyntax-only -aux-info prototypes -x c ferrule.h
{
    echo '#include "ferrule.h"'
    sed -n 's/.* extern \(.*ferrule_.*\);$/\1 { __builtin_trap(); }/p' prototypes
    echo 'enum constants {'
    # The version is the one constant that may change.
    sed -n '/FERRULE_VERSION/d; s/^#define \(FERRULE_[A-Z0-9_]*\) .*/value_of_\1 = \1,/p' ferrule.h
    echo '} constants;'
} >model.c
gcc -std=gnu2x -g -shared -fPIC model.c -o "$output"
