/* After a barrier, each rank prints its TCP sockets. Usage: sockets */
#include "job.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

static int option(int file, int name) {
    int value = 0;
    return getsockopt(file, SOL_SOCKET, name, &value, &(socklen_t){sizeof value}) ? 0 : value;
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Barrier(WORLD);
    for (int file = 0; file < 1024; file++) {
        struct sockaddr_storage storage;
        struct sockaddr *address = (struct sockaddr *)&storage;
        socklen_t len = sizeof storage;
        char text[NI_MAXHOST];
        if (option(file, SO_PROTOCOL) != IPPROTO_TCP) continue;
        if (!getpeername(file, address, &len)) {
            CHECK(!getnameinfo(address, len, text, sizeof text, NULL, 0, NI_NUMERICHOST));
            printf("rank %d talks to %s\n", rank, text + (strncmp(text, "::ffff:", 7) ? 0 : 7));
        } else if (!getsockname(file, address, &len)) {
            CHECK(!getnameinfo(address, len, NULL, 0, text, sizeof text, NI_NUMERICSERV));
            printf("rank %d %s %s\n", rank, option(file, SO_ACCEPTCONN) ? "listens on" : "has the port", text);
        }
    }
    /* A rank that finalizes closes its connections, which the other may not have seen yet. */
    MPI_Barrier(WORLD);
    return MPI_Finalize();
}
