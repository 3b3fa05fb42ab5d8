/* Usage: provider --list | CASE... */
#include "end.h"

#include <sys/socket.h>
#include <sys/wait.h>

static struct {
    const char *name;
    void (*run)(void);
} cases[64];
static size_t case_count;
static int channel;
static pid_t child;

void add_case(const char *name, void (*run)(void)) {
    CHECK(case_count < COUNT(cases));
    cases[case_count].name = name, cases[case_count++].run = run;
}

struct fi_info *new_hints(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("ferrule");
    return hints;
}

int get_info(const struct fi_info *hints, struct fi_info **info) {
    return fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, info);
}

struct end open_end(struct wishes wishes) {
    struct end end = {.owns_domain = !wishes.beside};
    struct fi_info *hints = new_hints();
    hints->caps = wishes.caps, hints->mode = wishes.mode, hints->tx_attr->op_flags = wishes.op_flags;
    hints->domain_attr->mr_mode = wishes.mr_mode;
    hints->domain_attr->threading = wishes.has_threads ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
    OK(get_info(hints, &end.info));
    fi_freeinfo(hints);
    if (wishes.beside) {
        end.domain = wishes.beside->domain;
    } else {
        OK(fi_fabric(end.info->fabric_attr, &end.fabric, NULL));
        OK(fi_domain(end.fabric, end.info, &end.domain, NULL));
    }
    struct fi_cq_attr queue = {.format = wishes.format ? wishes.format : FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    OK(fi_av_open(end.domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &end.av, NULL));
    OK(fi_cq_open(end.domain, &queue, &end.cq, NULL));
    OK(fi_cntr_open(end.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &end.counter, NULL));
    OK(fi_endpoint(end.domain, end.info, &end.ep, NULL));
    OK(fi_ep_bind(end.ep, &end.av->fid, 0));
    OK(fi_ep_bind(end.ep, &end.cq->fid, FI_TRANSMIT | FI_RECV | wishes.bind_flags));
    if (!wishes.counts_nothing) OK(fi_ep_bind(end.ep, &end.counter->fid, FI_SEND | FI_RECV | FI_READ | FI_WRITE));
    OK(fi_enable(end.ep));
    OK(fi_getname(&end.ep->fid, end.name, &(size_t){sizeof end.name}));
    return end;
}

void close_end(struct end *end) {
    if (end->ep) OK(fi_close(&end->ep->fid));
    OK(fi_close(&end->counter->fid));
    OK(fi_close(&end->cq->fid));
    OK(fi_close(&end->av->fid));
    if (end->owns_domain) OK(fi_close(&end->domain->fid) | fi_close(&end->fabric->fid));
    fi_freeinfo(end->info);
}

fi_addr_t insert(const struct end *end, const char *name) {
    fi_addr_t address;
    EQUAL(fi_av_insert(end->av, name, 1, &address, 0, NULL), 1);
    return address;
}

void open_pair(struct wishes wishes, struct end *one, struct end *other) {
    *one = open_end(wishes);
    wishes.beside = one;
    *other = open_end(wishes);
    OK(insert(one, other->name) | insert(other, one->name));
}

bool open_apart(struct wishes wishes, struct end *end) {
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    child = fork();
    channel = ends[!child], close(ends[!!child]);
    alarm(100);
    *end = open_end(wishes);
    char name[NAME_BYTES];
    swap(NULL, memcpy(name, end->name, sizeof name), sizeof name);
    OK(insert(end, name));
    return !child;
}

void swap(const struct end *end, void *bytes, size_t size) {
    EQUAL(send(channel, bytes, size, 0), size);
    ssize_t count;
    while ((count = recv(channel, bytes, size, end ? MSG_DONTWAIT : 0)) < 0) fi_cq_read(end->cq, NULL, 0), usleep(100);
    EQUAL(count, size);
}

void rejoin(void) {
    int status;
    if (!child) exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

entry next(const struct end *end) {
    entry found = {0};
    ssize_t count = fi_cq_sread(end->cq, &found, 1, NULL, 60000);
    EQUAL(count == -FI_EAVAIL ? fi_cq_readerr(end->cq, &found, 0) : count, 1);
    CHECK((count == -FI_EAVAIL) == (found.err != 0));
    return found;
}

entry expect(const struct end *end, void *context, int error) {
    entry found = next(end);
    EQUAL(found.err, error);
    CHECK(found.op_context == context);
    return found;
}

void expect_nothing(const struct end *end) {
    entry found;
    EQUAL(fi_cq_sread(end->cq, &found, 1, NULL, 10), -FI_EAGAIN);
    EQUAL(fi_cq_readerr(end->cq, &found, 0), -FI_EAGAIN);
}

int main(int count, char **words) {
    CHECK(count > 1);
    for (size_t at = 0; !strcmp(words[1], "--list"); at++) {
        if (at == case_count) return 0;
        puts(cases[at].name);
    }
    while (*++words) {
        size_t at = 0;
        while (strcmp(cases[at].name, *words))
            if (++at == case_count) FAIL("there is no case %s", *words);
        cases[at].run();
    }
}
