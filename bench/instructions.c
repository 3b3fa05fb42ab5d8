/* What one message costs the processor, in any MPI stack over verbs.  Usage: instructions BYTES...
 *
 * Times under emulation mean nothing, so rank 0 single-steps MPI's calls with x86's trap flag, and counts all that runs
 * outside libibverbs and its provider. Build with -mno-red-zone. Rank 1 is its partner. Any further ranks trade small
 * messages with it first, and then stay idle. For each size it prints the medians, and at the end what it holds:
 *     cost BYTES TO_SEND TO_RECEIVE SYSTEM_CALLS EMPTY_POLL
 *     held QUEUE_PAIRS PINNED_KIB */
#define _GNU_SOURCE
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

enum { WARM_UP = 100, ROUNDS = 21, BUSY_MARGIN = 60, TRAP_FLAG = 0x100, LARGEST = 4 << 20, MOST_RANGES = 32 };
enum { DATA, GO, NEVER, END };

static struct {
    uintptr_t from, to;
} verbs[MOST_RANGES];
static int verbs_count, rank;
static volatile long instructions, system_calls, stepping;

static void step(int signal, siginfo_t *info, void *context) {
    static uintptr_t last, verbs_frame;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    uintptr_t at = registers[REG_RIP], stack = registers[REG_RSP];
    (void)signal, (void)info;
    if (!stepping) registers[REG_EFL] &= ~TRAP_FLAG;
    if (verbs_frame && stack > verbs_frame) verbs_frame = 0;
    for (int each = 0; !verbs_frame && each < verbs_count; each++)
        if (at >= verbs[each].from && at < verbs[each].to) verbs_frame = stack;
    /* A string instruction traps once for each repeat. */
    if (!verbs_frame && at != last) {
        instructions++;
        system_calls += !memcmp((void *)at, "\x0f\x05", 2);
    }
    last = at;
}

static __attribute__((noinline)) void start(int counts) {
    instructions = 0, stepping = counts;
    if (counts) __asm__ volatile("pushf; orl $0x100, (%%rsp); popf" ::: "memory", "cc");
}

static long stop(void) {
    stepping = 0;
    return instructions;
}

static void find_verbs(void) {
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps) && verbs_count < MOST_RANGES)
        if (strstr(line, " r-xp ") && (strstr(line, "/libibverbs.so") || strstr(line, "/librxe")))
            verbs_count += sscanf(line, "%lx-%lx", &verbs[verbs_count].from, &verbs[verbs_count].to) == 2;
    fclose(maps);
}

static int ascending(const void *a, const void *b) { return (*(long *)a > *(long *)b) - (*(long *)a < *(long *)b); }

static long median(long *values) {
    qsort(values, ROUNDS, sizeof *values, ascending);
    return values[ROUNDS / 2];
}

/* Adds up the polls that did something, until the request is complete. */
static long finish(MPI_Request *request, int counts, long empty) {
    long sum = 0;
    for (int done = 0; !done;) {
        long calls = system_calls;
        start(counts);
        MPI_Test(request, &done, MPI_STATUS_IGNORE);
        long count = stop();
        if (done) sum += count;
        else if (count > empty + BUSY_MARGIN) sum += count - empty;
        else system_calls = calls;
    }
    return sum;
}

static long empty_poll(void) {
    long counts[ROUNDS];
    MPI_Request never;
    int done;
    MPI_Irecv(NULL, 0, MPI_BYTE, 1, NEVER, MPI_COMM_WORLD, &never);
    for (int each = 0; each < ROUNDS; each++) {
        start(1);
        MPI_Test(&never, &done, MPI_STATUS_IGNORE);
        counts[each] = stop();
    }
    MPI_Cancel(&never);
    MPI_Wait(&never, MPI_STATUS_IGNORE);
    return median(counts);
}

/* Rank 0 is counted, as the sender of each round's first message and the receiver of its second. */
static void measure(char *out, char *in, int bytes) {
    long sends[ROUNDS], receives[ROUNDS], calls[ROUNDS], empty = 0;
    for (int round = bytes > 65536 ? -4 : -WARM_UP; round < ROUNDS; round++) {
        MPI_Request send, receive;
        int counts = !rank && round >= 0;
        if (counts && !round) empty = empty_poll();
        if (rank) {
            MPI_Recv(in, bytes, MPI_BYTE, 0, DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Recv(NULL, 0, MPI_BYTE, 0, GO, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Send(in, bytes, MPI_BYTE, 0, DATA, MPI_COMM_WORLD);
            continue;
        }
        memset(out, round, bytes);
        system_calls = 0;
        start(counts);
        MPI_Isend(out, bytes, MPI_BYTE, 1, DATA, MPI_COMM_WORLD, &send);
        long sending = stop();
        sending += finish(&send, counts, empty);
        start(counts);
        MPI_Irecv(in, bytes, MPI_BYTE, 1, DATA, MPI_COMM_WORLD, &receive);
        long receiving = stop();
        MPI_Send(NULL, 0, MPI_BYTE, 1, GO, MPI_COMM_WORLD);
        receiving += finish(&receive, counts, empty);
        if (memcmp(in, out, bytes)) MPI_Abort(MPI_COMM_WORLD, 3);
        if (counts) sends[round] = sending, receives[round] = receiving, calls[round] = system_calls;
    }
    if (!rank) printf("cost %d %ld %ld %ld %ld\n", bytes, median(sends), median(receives), median(calls), empty);
    fflush(stdout);
}

/* A rank that has to wait sleeps, as all on a guest share one processor. */
static void await(int tag) {
    for (int found = 0; MPI_Iprobe(0, tag, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE), !found;) usleep(300000);
    MPI_Recv(NULL, 0, MPI_BYTE, 0, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void ping_pong(int peer) {
    if (rank) await(GO);
    else MPI_Send(NULL, 0, MPI_BYTE, peer, GO, MPI_COMM_WORLD);
    for (int round = 0; round < WARM_UP / 2; round++)
        MPI_Sendrecv(NULL, 0, MPI_BYTE, peer, DATA, NULL, 0, MPI_BYTE, peer, DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(int words, char **word) {
    char *out = aligned_alloc(4096, LARGEST), *in = aligned_alloc(4096, LARGEST);
    int ranks;
    MPI_Init(&words, &word);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int peer = ranks - 1; peer > 0; peer--)
        if (!rank || rank == peer) ping_pong(rank ? 0 : peer);
    find_verbs();
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = step, .sa_flags = SA_SIGINFO}, NULL);
    for (int each = 1; rank < 2 && each < words; each++) measure(out, in, atoi(word[each]));
    if (rank) await(END);
    else if (system("echo held $(rdma resource show qp | grep -c pid) $(awk '/VmPin/ {print $2}' /proc/$PPID/status)")) return 1;
    for (int peer = 1; !rank && peer < ranks; peer++) MPI_Send(NULL, 0, MPI_BYTE, peer, END, MPI_COMM_WORLD);
    return MPI_Finalize();
}
