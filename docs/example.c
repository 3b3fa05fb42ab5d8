/* A child sends its parent one message.
 *     cc example.c $(pkg-config --cflags --libs ferrule) && ./a.out */
#include <ferrule.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GREETING = 1 };

static void check(int status) {
    if (status >= 0) return;
    fprintf(stderr, "%s\n", ferrule_last_error());
    exit(1);
}

static void print(void *done, ferrule_endpoint_t from, unsigned tag, const void *data, size_t length) {
    (void)from, (void)tag;
    printf("received \"%.*s\"\n", (int)length, (const char *)data);
    *(int *)done = 1;
}

static void greet(ferrule_address_t address) {
    static const char text[] = "hello from the child";
    ferrule_t *ferrule;
    ferrule_endpoint_t parent;
    check(ferrule_open(NULL, &ferrule));
    check(ferrule_add_procs(ferrule, 1, &address, &parent));
    int status;
    while ((status = ferrule_sendi(ferrule, parent, NULL, 0, text, sizeof text - 1, FERRULE_ORDER_ANY, 0, GREETING)) ==
           FERRULE_ERR_BUSY)
        check(ferrule_wait(ferrule, 1));
    check(status);
    check(ferrule_finalize(ferrule));
}

int main(void) {
    ferrule_t *ferrule;
    ferrule_address_t address;
    int done = 0;
    check(ferrule_open(NULL, &ferrule));
    check(ferrule_register(ferrule, GREETING, print, &done));
    /* An address is plain bytes. Here the child inherits them; a pipe, a file or a launcher would do as well. */
    check(ferrule_address(ferrule, &address));
    if (fork() == 0) {
        greet(address);
        return 0;
    }
    while (!done) check(ferrule_wait(ferrule, -1));
    wait(NULL);
    check(ferrule_finalize(ferrule));
}
