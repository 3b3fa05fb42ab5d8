/* A CUDA-aware Open MPI with buffers on a real GPU. */
#include "../mpi/job.h"

#include "memory.h"

static char host[GPU_BYTES];

static void messages(void) {
    char *memory[KINDS];
    for (int kind = 0; kind < KINDS; kind++) memory[kind] = allocate(kind);
    for (int ends = 0; ends < KINDS * KINDS; ends++)
        for (int size = 1; size < 9 * MIB; size = size * 8 + 3) {
            char *out = memory[ends / KINDS] + 1, *in = memory[ends % KINDS] + GPU_BYTES / 2 - 100;
            copy(out, fill(host, size, ends + size + rank), size);
            /* Open MPI's own copies do not wait for the application's. */
            CUDA(cuCtxSynchronize());
            MPI_Sendrecv(out, size, MPI_BYTE, rank ^ 1, 0, in, size, MPI_BYTE, rank ^ 1, 0, WORLD, MPI_STATUS_IGNORE);
            if (!holds(copy(host, in, size), size, ends + size + (rank ^ 1))) FAIL("%d bytes between kinds %d", size, ends);
        }
}

static void strided(void) {
    enum { BLOCKS = 300, BLOCK = 500, SPAN = 2 * BLOCKS * BLOCK };
    MPI_Datatype every_other;
    MPI_Type_vector(BLOCKS, BLOCK, 2 * BLOCK, MPI_BYTE, &every_other), MPI_Type_commit(&every_other);
    char *out = copy(allocate(ALLOCATED), fill(host, SPAN, rank), SPAN), *in = copy(allocate(ALLOCATED), memset(host, 0, SPAN), SPAN);
    CUDA(cuCtxSynchronize());
    MPI_Sendrecv(out, 1, every_other, rank ^ 1, 0, in, 1, every_other, rank ^ 1, 0, WORLD, MPI_STATUS_IGNORE);
    copy(host, in, SPAN);
    for (int at = 0; at < SPAN; at++) EQUAL((unsigned char)host[at], at / BLOCK % 2 ? 0 : pattern_byte(at, rank ^ 1));
}

/* Only the odd ranks have their buffers on the GPU, so no rank can tell from its own what the others have. */
static void collectives(void) {
    int *out = (int *)allocate(rank % 2 ? ALLOCATED : HOST), *in = (int *)allocate(rank % 2 ? ALLOCATED : HOST), *values = (int *)host;
    for (int count = 1; count < MIB; count *= 23) {
        size_t size = count * sizeof(int);
        for (int at = 0; at < count * ranks; at++) values[at] = at + rank;
        copy(out, values, size * ranks);
        CUDA(cuCtxSynchronize());
        MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, WORLD);
        copy(values, in, size);
        for (int at = 0; at < count; at++) EQUAL(values[at], ranks * at + ranks * (ranks - 1) / 2);
        MPI_Allgather(out, count, MPI_INT, in, count, MPI_INT, WORLD);
        copy(values, in, size * ranks);
        for (int at = 0; at < count * ranks; at++) EQUAL(values[at], at % count + at / count);
        MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD);
        copy(values, in, size * ranks);
        for (int at = 0; at < count * ranks; at++) EQUAL(values[at], rank * count + at % count + at / count);
        MPI_Bcast(out, count, MPI_INT, 1, WORLD);
        copy(values, out, size);
        for (int at = 0; at < count; at++) EQUAL(values[at], at + 1);
    }
}

int main(int, char **names) {
    start_cuda();
    return run_cases(names, (struct test_case[]){NAMED(messages), NAMED(strided), NAMED(collectives)}, 3);
}
