/* Hangs, with something in each queue. Each rank prints its PID first. */
#include "job.h"

#include <unistd.h>

int main(int count, char **) {
    static char small[8], large[1 << 20];
    MPI_Request request;
    MPI_Comm other;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_dup(WORLD, &other);
    for (int each = 0; rank && each < 3; each++) MPI_Send(small, 8, MPI_CHAR, 0, 7, WORLD);
    if (rank) MPI_Isend(large, sizeof large, MPI_CHAR, 0, 8, WORLD, &request);
    for (int tag = 0; rank && tag < 100; tag++) MPI_Irecv(NULL, 0, MPI_CHAR, 0, tag, other, &request);
    if (!rank) MPI_Irecv(small, 8, MPI_CHAR, MPI_ANY_SOURCE, MPI_ANY_TAG, other, &request);
    /* Unlike a barrier, this message comes after the earlier ones. */
    MPI_Sendrecv(NULL, 0, MPI_CHAR, !rank, 1, NULL, 0, MPI_CHAR, !rank, 1, WORLD, MPI_STATUS_IGNORE);
    printf("%d %d\n", rank, getpid());
    fflush(stdout);
    /* One rank waits in MPI, and the other makes no call. With an argument, it waits in a collective. */
    if (count > 1) MPI_Barrier(WORLD);
    if (rank) pause();
    if (count > 1) MPI_Barrier(WORLD);
    return MPI_Recv(large, 4, MPI_CHAR, 1, 9, WORLD, MPI_STATUS_IGNORE);
}
