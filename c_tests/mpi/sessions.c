/* MPI 4 sessions start and stop the transport more than once in a process. */
#include "job.h"

int main(void) {
    for (int round = 0; round < 3; round++) {
        MPI_Session session;
        MPI_Group group;
        MPI_Comm all;
        int size, sum;
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
        MPI_Comm_create_from_group(group, (char[]){'a' + round, 0}, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &all);
        MPI_Comm_size(all, &size);
        MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, all);
        EQUAL(sum, size);
        MPI_Comm_free(&all);
        MPI_Group_free(&group);
        MPI_Session_finalize(&session);
    }
}
