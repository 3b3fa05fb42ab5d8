#!/usr/bin/env bash
# Lays the release build out under $DESTDIR$PREFIX, or takes it away.  Usage: install.sh install|uninstall
set -euo pipefail
prefix=${PREFIX:-/usr/local}
prefix=${prefix/#\~/$HOME}
[[ $prefix == /* ]] || prefix=$PWD/$prefix
root=${DESTDIR:-}$prefix
release=${CARGO_TARGET_DIR:-target}/release
plugins=lib/ferrule/openmpi
providers=lib/ferrule/libfabric
declare -A completions=(
    [bash]=share/bash-completion/completions/ferrule
    [zsh]=share/zsh/site-functions/_ferrule
    [fish]=share/fish/vendor_completions.d/ferrule.fish
)

if [[ $1 == uninstall ]]; then
    cd "$root" 2>/dev/null || exit 0
    rm -f bin/ferrule lib/libferrule.{so,so.1,a} "$plugins"/mca_{btl,mtl,osc,coll}_ferrule.so include/ferrule.h \
        lib/pkgconfig/ferrule.pc lib/systemd/system/ferrule-proxy.service share/man/man1/ferrule{,-*}.1 "${completions[@]}"
    rm -f "$providers/libferrule-fi.so"
    rm -rf share/doc/ferrule
    for folder in "$plugins" "$providers" lib/ferrule; do
        [[ ! -d $folder ]] || rmdir --ignore-fail-on-non-empty "$folder"
    done
    exit
fi

umask 022
mkdir -p "$root"/{bin,"$plugins","$providers",include,lib/pkgconfig,lib/systemd/system,share/doc/ferrule/docs}
# `install` makes a new file, so a job that has the old one mapped keeps running.
install -C -m 755 "$release/libferrule.so" "$root/lib/libferrule.so.1"
install -C -m 644 "$release/libferrule.a" "$root/lib/"
install -C -m 644 include/ferrule.h "$root/include/"
install -C -m 644 README.md LICENSE "$root/share/doc/ferrule/"
install -C -m 644 docs/* "$root/share/doc/ferrule/docs/"
ln -sfn libferrule.so.1 "$root/lib/libferrule.so"
for kind in btl mtl osc coll; do ln -sfn ../../libferrule.so.1 "$root/$plugins/mca_${kind}_ferrule.so"; done
ln -sfn ../../libferrule.so.1 "$root/$providers/libferrule-fi.so"
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
{
    printf '%s\n' "$prefix" | sed 's/[ #\\"'\'']/\\&/g; s/^/prefix=/'
    sed "s/@VERSION@/$version/" pkgconfig/ferrule.pc.in
} >"$root/lib/pkgconfig/ferrule.pc"
# The loader searches /usr/lib by itself, and distributions forbid a run path to it.
[[ ${prefix%/} != /usr ]] || sed -i 's/ -Wl,-rpath,[^ ]*//' "$root/lib/pkgconfig/ferrule.pc"
unit=$(<scripts/ferrule-proxy.service.in)
printf '%s\n' "${unit/@PREFIX@/"${prefix//%/%%}"}" >"$root/lib/systemd/system/ferrule-proxy.service"

# The old kind of run path comes before LD_LIBRARY_PATH, so the command always gets its own library.
cc -O2 -Wall -Wextra -Werror src/command/main.c -o "$root/bin/ferrule.new" "$root/lib/libferrule.so.1" \
    -Wl,--disable-new-dtags,-rpath,\$ORIGIN/../lib
mv "$root/bin/ferrule"{.new,}
"$root/bin/ferrule" man "$root/share/man/man1"
for shell in "${!completions[@]}"; do
    mkdir -p "$(dirname "$root/${completions[$shell]}")"
    "$root/bin/ferrule" completions "$shell" >"$root/${completions[$shell]}"
done
