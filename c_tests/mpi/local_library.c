/* Uses MPI as a language binding does, through a libmpi that is opened with RTLD_LOCAL. */
#include <dlfcn.h>

#include "../check.h"

int main(int, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
    CHECK(library && !dlsym(NULL, "MPI_Init"));
    int (*init)(void *, void *) = dlsym(library, "MPI_Init"), (*barrier)(void *) = dlsym(library, "MPI_Barrier");
    int (*finalize)(void) = dlsym(library, "MPI_Finalize");
    return init(NULL, NULL) || barrier(dlsym(library, "ompi_mpi_comm_world")) || finalize();
}
