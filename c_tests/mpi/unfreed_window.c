/* Ends with a window that is still open, as careless programs do. */
#include "job.h"

int main(void) {
    static int word;
    MPI_Win window;
    MPI_Init(NULL, NULL);
    MPI_Win_create(&word, sizeof word, 1, MPI_INFO_NULL, WORLD, &window);
    return MPI_Finalize();
}
