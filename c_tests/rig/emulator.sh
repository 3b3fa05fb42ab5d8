#!/usr/bin/env bash
# Unpacks QEMU from Debian 12's backports, and installs nothing.  Usage: emulator.sh FOLDER
#
# Debian 12's own QEMU 7.2 leaves stray bits in the flags after cmpxchg16b, which Linux's allocator and Open MPI's
# free lists both use. An interrupt just then makes them stick: the guest dies, or its memcpy runs backwards.
set -euo pipefail
recipe=$(sha256sum <"$0")
[[ -e $1/recipe && $(<"$1/recipe") == "$recipe" ]] && exit
echo "setup: unpacking a newer QEMU in $1" >&2
rm -rf "$1"
mkdir -p "$1/work/lists/partial"
cd "$1/work"

apt=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
# shellcheck disable=SC2016 # apt fills in the field.
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' 'Component: main' | sed -n 1p)
[[ $mirror ]] || { echo "setup: the two guests need Debian 12 (bookworm) among apt's sources" >&2; exit 1; }
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" >backports.list
apt+=(-o "Dir::Etc::SourceList=$PWD/backports.list" -o Dir::Etc::SourceParts=-)
apt-get "${apt[@]}" update
apt-get "${apt[@]}" -t bookworm-backports download qemu-system-{x86,common,data} seabios
for package in *.deb; do dpkg -x "$package" ..; done
cd ..
rm -rf work
echo "$recipe" >recipe
