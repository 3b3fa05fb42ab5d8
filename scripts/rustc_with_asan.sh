#!/usr/bin/env bash
# Cargo's RUSTC_WORKSPACE_WRAPPER for AddressSanitizer. Only this crate is built anew, together with the generic code
# that it uses. Stable Rust ships the sanitizer, but accepts its flag only with RUSTC_BOOTSTRAP.
[[ ${CARGO_CRATE_NAME:-} == ferrule ]] || exec "$@"
RUSTC_BOOTSTRAP=1 exec "$@" -Zsanitizer=address -Cforce-frame-pointers=yes -Clto=off
