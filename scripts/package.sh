#!/usr/bin/env bash
# Packs the release build under build/, and prints the file's name.  Usage: package.sh dist|deb|rpm
# `package.sh tree`, for the RPM spec, only lays a package's files out under $DESTDIR/usr.
set -euo pipefail
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
umask 022
chmod 755 "$stage"

# The crates that are compiled in ask that their notices go with them.
print_notices() {
    cargo tree --locked -e normal,no-proc-macro --prefix none --format '{p} {l}' | sort -u | grep -v '^ferrule \|(\*)' |
        while read -r name release licence; do
            printf '\n==== %s %s: %s\n' "$name" "$release" "$licence"
            find "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${release#v}" -maxdepth 1 -type f \
                \( -iname 'licen[cs]e*' -o -iname 'copyright*' \) -exec cat {} +
        done
}

lay_out() {
    DESTDIR=$stage PREFIX=$1 scripts/install.sh install
    strip --strip-debug "$stage$1"/{bin/ferrule,lib/libferrule.so.1,lib/libferrule.a}
    print_notices >"$stage$1/share/doc/ferrule/THIRD-PARTY"
}

if [[ $1 == dist ]]; then
    name=ferrule-$version
    file=build/$name-linux-$(uname -m).tar.gz
    lay_out "/$name"
    sed -i "1c prefix=\${pcfiledir}/../.." "$stage/$name/lib/pkgconfig/ferrule.pc"
    sed -i 's|^ExecStart="[^"]*"|ExecStart=ferrule|' "$stage/$name/lib/systemd/system/ferrule-proxy.service"
    tar -C "$stage" --owner=0 --group=0 --numeric-owner --sort=name -czf "$file" "$name"
elif [[ $1 == tree ]]; then
    lay_out /usr
    mkdir -p "$DESTDIR"
    cp -a "$stage/usr" "$DESTDIR/"
    exit
elif [[ $1 == rpm ]]; then
    command -v rpmbuild >/dev/null || { echo "make rpm needs rpmbuild; make dist does not" >&2; exit 1; }
    rpmbuild --quiet -bb --build-in-place --nodeps --with prebuilt --define "_topdir $stage" packaging/ferrule.spec >&2
    file=build/$(basename "$stage"/RPMS/*/ferrule-"$version"-*.rpm)
    mv "$stage"/RPMS/*/"${file#build/}" build/
else
    command -v dpkg-deb >/dev/null || { echo "make deb needs dpkg-deb; make dist does not" >&2; exit 1; }
    file=build/ferrule_${version}_$(dpkg --print-architecture).deb
    lay_out /usr
    mv "$stage"/usr/share/zsh/{site-functions,vendor-completions}
    mv "$stage"/usr/share/doc/ferrule/{LICENSE,copyright}
    install -m 644 packaging/README.Debian "$stage/usr/share/doc/ferrule/"
    gzip -9n "$stage"/usr/share/man/man1/*
    glibc=$(objdump -T "$stage"/usr/{bin/ferrule,lib/libferrule.so.1} | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1)
    mkdir "$stage/DEBIAN"
    echo 'activate-noawait ldconfig' >"$stage/DEBIAN/triggers"
    cat >"$stage/DEBIAN/control" <<CONTROL
Package: ferrule
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-The ferrule project} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$stage/usr" | cut -f1)
Depends: libc6 (>= ${glibc#GLIBC_}), libgcc-s1
Recommends: openmpi-bin, libibverbs1, ibverbs-providers, librdmacm1
Section: net
Priority: optional
Description: RDMA and shared-memory transport for Open MPI
 A plugin that unmodified Open MPI 4.1 and 5.0 load, a C library, and a
 command that runs jobs and diagnoses clusters.
 .
 Start a job with "ferrule run", or run "sudo ferrule site on" on every host to
 make plain mpirun and srun use ferrule. "sudo ferrule site off" undoes that.
CONTROL
    dpkg-deb --root-owner-group -Zgzip --build "$stage" "$file" >/dev/null
fi
echo "$file"
