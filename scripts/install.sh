#!/usr/bin/env bash
# Lays the release build out under $DESTDIR$PREFIX, or takes it away.  Usage: install.sh install|uninstall
set -euo pipefail
prefix=${PREFIX:-/usr/local}
prefix=${prefix/#\~/$HOME}
[[ $prefix == /* ]] || prefix=$PWD/$prefix
root=${DESTDIR:-}$prefix
release=${CARGO_TARGET_DIR:-target}/release
plugins=lib/ferrule/openmpi

if [[ $1 == uninstall ]]; then
    rm -f "$root"/{lib/libferrule.{so,so.1,a},"$plugins"/mca_{btl,mtl}_ferrule.so,include/ferrule.h,lib/pkgconfig/ferrule.pc}
    for folder in "$root/$plugins" "$root/lib/ferrule"; do
        [[ ! -d $folder ]] || rmdir --ignore-fail-on-non-empty "$folder"
    done
    exit
fi

umask 022
mkdir -p "$root"/{"$plugins",include,lib/pkgconfig}
# `install` makes a new file, so a job that has the old one mapped keeps running.
install -C -m 755 "$release/libferrule.so" "$root/lib/libferrule.so.1"
install -C -m 644 "$release/libferrule.a" "$root/lib/"
install -C -m 644 include/ferrule.h "$root/include/"
ln -sfn libferrule.so.1 "$root/lib/libferrule.so"
for kind in btl mtl; do ln -sfn ../../libferrule.so.1 "$root/$plugins/mca_${kind}_ferrule.so"; done
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
{
    printf '%s\n' "$prefix" | sed 's/[ #\\"'\'']/\\&/g; s/^/prefix=/'
    sed "s/@VERSION@/$version/" pkgconfig/ferrule.pc.in
} >"$root/lib/pkgconfig/ferrule.pc"
