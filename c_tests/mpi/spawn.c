/* A parent spawns children one by one, merges with and talks to each, and then disconnects from them.
 * None ends before the last has started, as that can hang 4.1's launcher, over any transport. */
#include "job.h"

static void talk(MPI_Comm between, int is_child) {
    static char out[200 * KIB], in[200 * KIB];
    MPI_Comm merged;
    MPI_Intercomm_merge(between, is_child, &merged);
    fill(out, sizeof out, is_child);
    MPI_Sendrecv(out, sizeof out, MPI_BYTE, !is_child, 0, in, sizeof in, MPI_BYTE, !is_child, 0, merged, MPI_STATUS_IGNORE);
    CHECK(holds(in, sizeof in, !is_child));
    MPI_Comm_free(&merged);
}

int main(int, char **arguments) {
    MPI_Comm between;
    MPI_Init(NULL, NULL);
    MPI_Comm_get_parent(&between);
    if (between != MPI_COMM_NULL) {
        talk(between, 1);
        MPI_Comm_disconnect(&between);
        return MPI_Finalize();
    }
    MPI_Comm children[5];
    for (size_t at = 0; at < COUNT(children); at++) {
        MPI_Comm_spawn(arguments[0], MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &children[at], MPI_ERRCODES_IGNORE);
        talk(children[at], 0);
    }
    for (size_t at = 0; at < COUNT(children); at++) MPI_Comm_disconnect(&children[at]);
    /* Long enough for a child's orderly end to be mistaken for a death. */
    for (double began = MPI_Wtime(); MPI_Wtime() < began + 2; usleep(1000))
        MPI_Iprobe(0, 0, WORLD, &(int){0}, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
