/* Prints the processor's flags after a cmpxchg16b that succeeds. emulator.sh says why they matter. */
#include <inttypes.h>
#include <stdio.h>

int main(void) {
    static _Alignas(16) uint64_t pair[2];
    uint64_t flags, sum = 0;
    /* A faulty emulator takes the addend for the flags. The stack pointer first steps over the red zone. */
    __asm__ volatile("lea -128(%%rsp), %%rsp; pushf; popf; jmp 1f\n"
                     "1: add %[addend], %[sum]; xor (%[pair]), %[sum]; lock cmpxchg16b (%[pair])\n"
                     "pushf; pop %[flags]; lea 128(%%rsp), %%rsp"
                     : [flags] "=r"(flags), [sum] "+r"(sum)
                     : [addend] "r"(UINT64_C(0x88500400)), [pair] "r"(pair), "a"(0L), "b"(0L), "c"(0L), "d"(0L)
                     : "memory", "cc");
    printf("%#" PRIx64 "\n", flags);
    return 0;
}
