/* Stands in for Open MPI's GPU support: it marks the convertors of device memory, and lets them reach its bytes.
 * With a stand-in libcuda preloaded, the memory is that library's. */
#include "job.h"

#include <dlfcn.h>

#include "../stand_in_device.h"

enum { FLAGS_AT = 20, BASE_AT = 72, ON_DEVICE = 0x400000 };
static char *device;

#define MARKING(name)                                                                 \
    int name(char *convertor, void *type, size_t count, const void *buffer) {         \
        int status = ((typeof(name) *)dlsym(RTLD_NEXT, #name))(convertor, type, count, buffer); \
        if (is_on(device, buffer)) *(uint32_t *)(convertor + FLAGS_AT) |= ON_DEVICE;  \
        return status;                                                                \
    }
#define REACHING(name)                                                                \
    int name(char *convertor, void *vector, uint32_t *count, size_t *size) {          \
        char **base = (char **)(convertor + BASE_AT), *given = *base;                 \
        *base = bytes_of(device, given);                                              \
        int status = ((typeof(name) *)dlsym(RTLD_NEXT, #name))(convertor, vector, count, size); \
        *base = given;                                                                \
        return status;                                                                \
    }
MARKING(opal_convertor_prepare_for_send)
MARKING(opal_convertor_prepare_for_recv)
REACHING(opal_convertor_pack)
REACHING(opal_convertor_unpack)

static void sizes(void) {
    char *(*of_cuda)(void) = dlsym(RTLD_DEFAULT, "stand_in_memory");
    bool *has_cuda = dlsym(RTLD_DEFAULT, "opal_cuda_support");
    device = of_cuda ? of_cuda() : map_device();
    if (of_cuda && has_cuda) *has_cuda = true;
    for (int size = 1; size <= MIB; size *= 4) {
        char *in = device + MIB;
        fill(bytes_of(device, device), size, size);
        MPI_Sendrecv(device, size, MPI_BYTE, rank ^ 1, 0, in, size, MPI_BYTE, rank ^ 1, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(bytes_of(device, in), size, size));
    }
    MPI_Datatype every_other;
    MPI_Type_vector(100 * KIB, 1, 2, MPI_BYTE, &every_other), MPI_Type_commit(&every_other);
    memset(bytes_of(device, device + MIB), 0, MIB);
    MPI_Sendrecv(device, 1, every_other, rank ^ 1, 0, device + MIB, 1, every_other, rank ^ 1, 0, WORLD, MPI_STATUS_IGNORE);
    for (int at = 0; at < 200 * KIB; at++) EQUAL((unsigned char)bytes_of(device, device + MIB)[at], at % 2 ? 0 : pattern_byte(at, MIB));
    if (of_cuda && has_cuda) *has_cuda = false;
}

/* Only the odd ranks have their buffers on the device. Every other integer is used, or all are. */
static void collectives(void) {
    enum { ACCELERATOR_NAME_AT = 84 };
    static int on_host[2 * MIB / sizeof(int)];
    bool *has_cuda = dlsym(RTLD_DEFAULT, "opal_cuda_support");
    char *accelerator = dlsym(RTLD_DEFAULT, "opal_accelerator_base_selected_component");
    device = ((char *(*)(void))dlsym(RTLD_DEFAULT, "stand_in_memory"))();
    if (has_cuda) *has_cuda = true;
    if (accelerator) strcpy(accelerator + ACCELERATOR_NAME_AT, "fake");
    char *out = rank % 2 ? device : (char *)on_host, *in = out + MIB;
    int *sent = rank % 2 ? (int *)bytes_of(device, out) : on_host, *received = sent + MIB / sizeof(int);
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced), MPI_Type_commit(&spaced);
    for (int count = 1; count < 40000; count = count * 31 + 2)
        for (int step = 1; step <= 2; step++) {
            MPI_Datatype type = step == 1 ? MPI_INT : spaced;
            for (int at = 0; at < count * ranks * step; at++) sent[at] = at + rank;
            MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, WORLD);
            for (int at = 0; at < count; at++) EQUAL(received[at], ranks * at + ranks * (ranks - 1) / 2);
            MPI_Allgather(out, count, type, in, count, MPI_INT, WORLD);
            for (int at = 0; at < count * ranks; at++) EQUAL(received[at], at % count * step + at / count);
            MPI_Alltoall(out, count, MPI_INT, in, count, type, WORLD);
            for (int at = 0; at < count * ranks; at++) EQUAL(received[at * step], rank * count + at % count + at / count);
            MPI_Bcast(out, count, type, 1, WORLD);
            for (int at = 0; at < count * step; at++) EQUAL(sent[at], at + (at % step ? rank : 1));
        }
    if (has_cuda) *has_cuda = false;
}

int main(int, char **names) { return run_cases(names, (struct test_case[]){NAMED(sizes), NAMED(collectives)}, 2); }
