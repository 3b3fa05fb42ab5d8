#!/usr/bin/env bash
# Makes the guests' kernel and initramfs from Debian 12's packages, and installs nothing.  Usage: prepare.sh FOLDER
set -euo pipefail
here=$(dirname "$(realpath "$0")")
recipe=$(cat "$here/prepare.sh" "$here/init.sh" | sha256sum)
[[ -e $1/recipe && $(<"$1/recipe") == "$recipe" ]] && exit
echo "setup: making a kernel for the two guests in $1" >&2
mkdir -p "$1"
cd "$1"
rm -rf recipe work
mkdir work
cd work

# Package lists of its own need no root, and are never out of date.
mkdir -p lists/partial
apt=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
apt-get "${apt[@]}" update
image=$(apt-cache "${apt[@]}" depends linux-image-6.12-amd64 | awk '/Depends: linux-image/ {print $2}')
version=${image#linux-image-}
apt-get "${apt[@]}" download "$image" linux-source-6.12 "linux-headers-$version" \
    "linux-headers-${version%-amd64}-common" "linux-kbuild-${version%-amd64}"
for package in linux-{image,headers,kbuild}-*.deb; do dpkg -x "$package" kernel; done
PATH=$PATH:/usr/sbin:/sbin
depmod -b kernel "$version"

# Debian ships software iWARP only as source. The headers' Makefile includes an absolute path.
headers=$PWD/kernel/usr/src/linux-headers-$version
sed -i "s# /usr/src/# $PWD/kernel/usr/src/#" "$headers/Makefile"
mkdir siw
dpkg --fsys-tarfile linux-source-*.deb | tar -xO --wildcards '*/linux-source-*.tar.xz' | xz -dT0 |
    tar -x -C siw --strip-components=5 --wildcards '*/drivers/infiniband/sw/siw/*'
MAKEFLAGS='' make -s -j2 -C "$headers" M="$PWD/siw" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules

mkdir -p root/{bin,modules,proc,sys,dev,host}
cp /bin/busybox root/bin/
install "$here/init.sh" root/init
order=10
for module in virtio_pci virtio_net 9pnet_virtio 9p crc32_generic crc32c_generic libcrc32c ib_uverbs rdma_ucm rdma_rxe \
    sch_netem sch_prio cls_u32; do
    modprobe -d kernel -S "$version" --show-depends $module
done | awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r file; do
    order=$((order + 1))
    xz -dcf "$file" >"root/modules/$order.ko"
done
strip -g siw/siw.ko -o root/modules/99.ko
(cd root && find . | cpio -o -H newc --quiet) >../initrd
cp "kernel/boot/vmlinuz-$version" ../vmlinuz
cd ..
rm -rf work
echo "$recipe" >recipe
