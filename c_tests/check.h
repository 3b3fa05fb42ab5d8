/* Checks and test data, for every test program. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FAIL(format, ...)                                                       \
    do {                                                                        \
        fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, __VA_ARGS__); \
        _exit(1);                                                               \
    } while (0)
#define CHECK(condition)                                  \
    do {                                                  \
        if (!(condition)) FAIL("%s is false", #condition); \
    } while (0)
#define EQUAL(actual, expected)                                                            \
    do {                                                                                   \
        long long actual_ = (actual), expected_ = (expected);                              \
        if (actual_ != expected_) FAIL("%s is %lld, not %lld", #actual, actual_, expected_); \
    } while (0)
#define AT_MOST(actual, limit)                                                              \
    do {                                                                                    \
        long long actual_ = (actual), limit_ = (limit);                                     \
        if (actual_ > limit_) FAIL("%s is %lld, more than %lld", #actual, actual_, limit_); \
    } while (0)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* No shift by a power of two repeats it, so misplaced pieces show. */
static inline unsigned char pattern_byte(size_t at, unsigned seed) {
    return (unsigned char)((at + seed * 0x10001ull) * 0x9e3779b97f4a7c15ull >> 56);
}

static inline void *fill(void *bytes, size_t size, unsigned seed) {
    for (size_t at = 0; at < size; at++) ((unsigned char *)bytes)[at] = pattern_byte(at, seed);
    return bytes;
}

static inline bool holds(const void *bytes, size_t size, unsigned seed) {
    for (size_t at = 0; at < size; at++)
        if (((const unsigned char *)bytes)[at] != pattern_byte(at, seed)) return false;
    return true;
}
