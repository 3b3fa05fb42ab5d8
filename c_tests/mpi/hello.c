/* Prints its arguments on rank 0, once every rank has been heard from. */
#include "job.h"

int main(int, char **words) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Barrier(WORLD);
    while (*++words && !rank) printf("[%s]\n", *words);
    return MPI_Finalize();
}
