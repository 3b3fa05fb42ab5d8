/* A child sends three tagged messages, and its parent picks them out in another order. */
#define _POSIX_C_SOURCE 200809L
#include <ferrule.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static int must(int status) {
    if (status < 0) fprintf(stderr, "%s\n", ferrule_last_error()), exit(1);
    return status;
}

int main(void) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets)) return 1;
    int is_child = fork() == 0;

    ferrule_t *ferrule;
    ferrule_address_t own;
    ferrule_endpoint_t peer;
    char theirs[4096];
    must(ferrule_open(NULL, &ferrule));
    must(ferrule_address(ferrule, &own));
    if (write(sockets[is_child], own.bytes, own.length) < 0) return 1;
    ssize_t length = read(sockets[is_child], theirs, sizeof theirs);
    must(ferrule_add_procs(ferrule, 1, &(ferrule_address_t){theirs, length < 0 ? 0 : (size_t)length}, &peer));

    const char *words[] = {"first", "second", "third"};
    for (uint64_t number = 0; is_child && number < 3; number++)
        must(ferrule_tagged_send(ferrule, peer, (ferrule_tag_t){number, 0}, words[number], strlen(words[number]) + 1, 0));

    /* Tag 2 exactly, and then twice the oldest with any tag. */
    for (int step = 0; !is_child && step < 3; step++) {
        char text[16];
        ferrule_request_t request;
        ferrule_tagged_status_t status = {.size = sizeof status};
        ferrule_tag_t wanted = {2, 0}, ignored = {step ? UINT64_MAX : 0, 0};
        must(ferrule_tagged_irecv(ferrule, FERRULE_ANY_SOURCE, wanted, ignored, text, sizeof text, &request));
        must(ferrule_tagged_wait(ferrule, request, -1, &status));
        printf("tag %d: %s\n", (int)status.tag.low, text);
    }
    must(ferrule_finalize(ferrule));
    if (!is_child) wait(NULL);
}
