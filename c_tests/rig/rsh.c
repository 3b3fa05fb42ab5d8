/* A remote shell between the two guests, whose network leads nowhere else.
 * Usage: rsh --serve | rsh [-OPTION...] HOST COMMAND... Standard input, output, errors and the status all get through. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "../check.h"

/* The first three are also file descriptors. An empty frame of input is its end. */
enum { INPUT, OUTPUT, ERRORS, STATUS, COMMAND };

static struct {
    int kind, size;
    char bytes[65536];
} frame;

static void send_frame(int link, int kind, int size) {
    frame.kind = kind, frame.size = size;
    send(link, &frame, 2 * sizeof(int) + size, MSG_NOSIGNAL);
}

static bool receive_frame(int link) {
    return recv(link, &frame, 2 * sizeof(int), MSG_WAITALL) == 2 * sizeof(int) && frame.size < (int)sizeof frame.bytes &&
           (!frame.size || recv(link, frame.bytes, frame.size, MSG_WAITALL) == frame.size);
}

/* Passes on what a watched file has, and stops watching it at its end. */
static void forward(struct pollfd *from, int link, int kind) {
    if (!from->revents) return;
    int size = read(from->fd, frame.bytes, 4096);
    if (size <= 0) from->fd = -1;
    send_frame(link, kind, size > 0 ? size : 0);
}

static void run_command(int link) {
    int pipes[3][2], status;
    CHECK(receive_frame(link));
    for (int each = 0; each < 3; each++) CHECK(!pipe2(pipes[each], O_CLOEXEC));
    signal(SIGCHLD, SIG_DFL);
    pid_t child = fork();
    if (!child) {
        for (int each = 0; each < 3; each++) dup2(pipes[each][each != INPUT], each);
        setsid();
        execl("/bin/bash", "bash", "-c", frame.bytes, NULL);
        _exit(127);
    }
    signal(SIGPIPE, SIG_IGN);
    for (int each = 0; each < 3; each++) close(pipes[each][each != INPUT]);
    struct pollfd watched[] = {{link, POLLIN, 0}, {pipes[OUTPUT][0], POLLIN, 0}, {pipes[ERRORS][0], POLLIN, 0}};
    while ((watched[OUTPUT].fd >= 0 || watched[ERRORS].fd >= 0) && poll(watched, 3, -1) > 0) {
        forward(&watched[OUTPUT], link, OUTPUT);
        forward(&watched[ERRORS], link, ERRORS);
        if (!watched[0].revents) continue;
        if (!receive_frame(link)) {
            kill(-child, SIGTERM);
            break;
        }
        if (write(pipes[INPUT][1], frame.bytes, frame.size) <= 0) close(pipes[INPUT][1]), pipes[INPUT][1] = -1;
    }
    waitpid(child, &status, 0);
    frame.bytes[0] = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    send_frame(link, STATUS, 1);
    /* Closing with input unread would reset the connection, and lose the status. */
    while (receive_frame(link)) {}
}

static int call(int link, char **words) {
    int size = 0;
    while (*words) size += snprintf(frame.bytes + size, sizeof frame.bytes - size, "%s ", *words++);
    send_frame(link, COMMAND, size + 1);
    for (struct pollfd watched[] = {{INPUT, POLLIN, 0}, {link, POLLIN, 0}}; poll(watched, 2, -1) > 0;) {
        forward(&watched[0], link, INPUT);
        if (!watched[1].revents) continue;
        if (!receive_frame(link)) break;
        if (frame.kind == STATUS) return (unsigned char)frame.bytes[0];
        if (write(frame.kind, frame.bytes, frame.size) < 0) break;
    }
    return 255;
}

int main(int count, char **words) {
    CHECK(count > 1);
    bool serves = !strcmp(*++words, "--serve");
    while (!serves && **words == '-') words++;
    struct addrinfo *address;
    int link = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(!getaddrinfo(serves ? getenv("RIG_NAME") : *words, "514", &(struct addrinfo){.ai_family = AF_INET}, &address));
    CHECK(!setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    if (!serves) return connect(link, address->ai_addr, address->ai_addrlen) ? 255 : call(link, words + 1);
    CHECK(!bind(link, address->ai_addr, address->ai_addrlen) && !listen(link, 64));
    signal(SIGCHLD, SIG_IGN);
    for (int caller; (caller = accept4(link, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(caller)) {
        if (fork()) continue;
        run_command(caller);
        return 0;
    }
    return 1;
}
