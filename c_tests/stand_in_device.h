/* The memory of a stand-in device. Its addresses fault when touched, and its bytes lie at a fixed distance from them. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>

enum { DEVICE_BYTES = 32 << 20 };

static inline char *map_device(void) {
    char *device = mmap(NULL, 2 * DEVICE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(device + DEVICE_BYTES, DEVICE_BYTES, PROT_READ | PROT_WRITE);
    return device;
}

static inline bool is_on(const char *device, const void *address) {
    return device && (const char *)address >= device && (const char *)address < device + DEVICE_BYTES;
}

/* Where the CPU finds the bytes of any address. */
static inline char *bytes_of(const char *device, const void *address) {
    return (char *)address + (is_on(device, address) ? DEVICE_BYTES : 0);
}
