/* Stands in for GPU support: sends from memory that faults if touched, and that only the convertor can read. */
#include "job.h"

#include <dlfcn.h>
#include <sys/mman.h>

enum { FLAGS_AT = 20, BASE_AT = 72, ON_DEVICE = 0x400000 };
static char *device, staging[MIB];
static int packs;

static char **base_of(char *convertor) { return (char **)(convertor + BASE_AT); }

static bool on_device(const char *address) { return address >= device && address < device + MIB; }

int opal_convertor_prepare_for_send(char *convertor, void *type, size_t count, const void *buffer) {
    __typeof__(opal_convertor_prepare_for_send) *real = dlsym(RTLD_NEXT, __func__);
    int status = real(convertor, type, count, buffer);
    if (device && on_device(buffer)) *(uint32_t *)(convertor + FLAGS_AT) |= ON_DEVICE;
    return status;
}

int opal_convertor_pack(char *convertor, void *vector, uint32_t *count, size_t *size) {
    __typeof__(opal_convertor_pack) *real = dlsym(RTLD_NEXT, __func__);
    char *base = *base_of(convertor);
    if (device && on_device(base)) {
        *base_of(convertor) = staging + (base - device);
        packs++;
    }
    int status = real(convertor, vector, count, size);
    *base_of(convertor) = base;
    return status;
}

static void sizes(void) {
    static char in[MIB];
    device = mmap(NULL, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int size = 1; size <= MIB; size *= 4) {
        fill(staging, size, size);
        MPI_Sendrecv(device, size, MPI_BYTE, rank ^ 1, 0, in, size, MPI_BYTE, rank ^ 1, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(in, size, size));
    }
    CHECK(packs > 10);
}

int main(int, char **names) { return run_cases(names, (struct test_case[]){NAMED(sizes)}, 1); }
