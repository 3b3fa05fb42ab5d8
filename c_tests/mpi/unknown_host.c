/* Makes Open MPI claim a version whose layouts ferrule does not know. */
#include "job.h"

int PMPI_Get_library_version(char *text, int *length) {
    *length = sprintf(text, "Open MPI v6.0.0, package: a test");
    return MPI_SUCCESS;
}

int main(void) { return MPI_Init(NULL, NULL) || MPI_Barrier(WORLD) || MPI_Finalize(); }
