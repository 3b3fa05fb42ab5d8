/* Starts a case's ranks, and relays what they gather over their standard input and output.
 * Usage: harness --list | harness CASE [COMMAND...]. Odd ranks are started through the command, if there is one. */
#include "harness.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

int rank, ranks;
static struct test_case *cases;
static const uint32_t DYING = UINT32_MAX;

struct child {
    pid_t pid;
    int to, from;
    bool ended, dying;
};

void add_case(struct test_case *entry) {
    entry->next = cases;
    cases = entry;
}

static bool read_all(int fd, void *bytes, size_t size) {
    for (ssize_t got; size; size -= got, bytes = (char *)bytes + got)
        if ((got = read(fd, bytes, size)) <= 0) return false;
    return true;
}

static bool write_all(int fd, const void *bytes, size_t size) { return write(fd, bytes, size) == (ssize_t)size; }

void gather(const void *mine, size_t size, void *all) {
    CHECK(write_all(1, &(uint32_t){size}, 4) && write_all(1, mine, size) && read_all(0, all, size * ranks));
}

void barrier(void) { gather("", 1, (char[MOST_RANKS]){0}); }

void die(void) {
    CHECK(write_all(1, &DYING, 4));
    raise(SIGKILL);
    abort();
}

static struct child start_rank(char *program, char *name, int number, char **command) {
    int down[2], up[2];
    CHECK(!pipe2(down, O_CLOEXEC) && !pipe2(up, O_CLOEXEC));
    pid_t pid = fork();
    if (!pid) {
        char text[16], *arguments[64], **next = arguments;
        snprintf(text, sizeof text, "%d", number);
        while (number % 2 && *command) *next++ = *command++;
        memcpy(next, (char *[]){program, "--rank", name, text, NULL}, 5 * sizeof *next);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(down[0], 0);
        dup2(up[1], 1);
        execvp(arguments[0], arguments);
        FAIL("cannot run %s", arguments[0]);
    }
    close(down[0]);
    close(up[1]);
    return (struct child){.pid = pid, .to = down[1], .from = up[0]};
}

/* Returns the size of the child's next contribution, or 0 once it has ended as it should. */
static uint32_t next_size(struct child *child) {
    uint32_t size;
    while (!child->ended && read_all(child->from, &size, 4)) {
        if (size != DYING) return size;
        child->dying = true;
    }
    if (!child->ended) {
        int status;
        waitpid(child->pid, &status, 0);
        if (status && !child->dying) FAIL("a rank ended with wait status %#x", status);
        child->ended = true;
    }
    return 0;
}

static void relay(struct child *children) {
    for (;;) {
        static char all[MOST_RANKS * 4096];
        uint32_t size = 0;
        memset(all, 0, sizeof all);
        for (int each = 0; each < ranks; each++) {
            uint32_t own = next_size(&children[each]);
            if (!own) continue;
            CHECK(own <= 4096 && (!size || own == size));
            size = own;
            CHECK(read_all(children[each].from, all + each * size, size));
        }
        if (!size) return;
        for (int each = 0; each < ranks; each++)
            if (!children[each].ended) write_all(children[each].to, all, size * ranks);
    }
}

int main(int count, char **arguments) {
    CHECK(count > 1);
    bool is_rank = !strcmp(arguments[1], "--rank");
    for (struct test_case *each = cases; each; each = each->next) {
        if (!strcmp(arguments[1], "--list")) printf("%s %s\n", each->name, each->traits);
        if (strcmp(arguments[1 + is_rank], each->name)) continue;
        ranks = each->ranks;
        if (is_rank) {
            rank = atoi(arguments[3]);
            each->run();
            return 0;
        }
        struct child children[MOST_RANKS];
        for (int number = 0; number < ranks; number++)
            children[number] = start_rank(arguments[0], arguments[1], number, arguments + 2);
        signal(SIGPIPE, SIG_IGN);
        relay(children);
        return 0;
    }
    CHECK(!strcmp(arguments[1], "--list"));
}
