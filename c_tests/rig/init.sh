#!/bin/busybox sh
# shellcheck shell=dash
# The initramfs of both guests. They see the host's files read-only, and share a folder at /run/rig.
/bin/busybox --install -s /bin
mount -t proc proc /proc
for module in /modules/*; do insmod "$module" 2>/dev/null; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
cd /host || exit
mount -t proc proc proc
mount -t sysfs sys sys
mount -t devtmpfs dev dev
mkdir -p dev/shm dev/pts
mount -t devpts pts dev/pts
ln -s /proc/self/fd dev/fd
mount -t tmpfs tmpfs dev/shm
mount -t tmpfs tmpfs run
mkdir -m 1777 run/rig run/tmp
mount -t 9p -o trans=virtio,version=9p2000.L rig run/rig
mount --move . /
exec chroot . /bin/bash /run/rig/guest.sh
