/* With a proxy, whose process is in the variable DAEMON for rank 0. */
#include "harness.h"

CASE(a_dead_proxy_fails_what_waits_and_what_follows, 2, "proxy") {
    ferrule_request_t request;
    ferrule_tag_t tag = {0, 0};
    start(NULL);
    send_numbered(!rank, 8);
    UNTIL(received.total);
    OK(ferrule_tagged_irecv(engine, peers[!rank], tag, tag, NULL, 0, &request));
    barrier();
    if (!rank) CHECK(!kill(atoi(getenv("DAEMON")), SIGKILL));
    GIVES(ferrule_tagged_wait(engine, request, -1, NULL), FERRULE_ERR_PEER_LOST);
    CHECK(rank || (strstr(ferrule_last_error(), "the proxy at") && strstr(ferrule_last_error(), "has failed: it has ended")));
    GIVES(ferrule_tagged_send(engine, peers[!rank], tag, NULL, 0, 0), FERRULE_ERR_PEER_LOST);
    OK(ferrule_finalize(engine));
}
