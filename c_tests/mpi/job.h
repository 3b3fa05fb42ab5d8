/* What the MPI test programs share. Each takes the names of the cases to run. */
#pragma once
#define _GNU_SOURCE
#include <mpi.h>
#include <string.h>
#include <sys/resource.h>

#include "../check.h"

#define WORLD MPI_COMM_WORLD
#define NAMED(function) {#function, function}
enum { KIB = 1024, MIB = 1024 * KIB };

struct test_case {
    const char *name;
    void (*run)(void);
};

__attribute__((unused)) static int rank, ranks;

static inline long peak_mib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss / KIB;
}

static inline int run_cases(char **names, const struct test_case *cases, size_t count) {
    int wanted = MPI_THREAD_SINGLE, provided;
    for (char **name = names + 1; *name; name++)
        if (strstr(*name, "threads")) wanted = MPI_THREAD_MULTIPLE;
    MPI_Init_thread(NULL, NULL, wanted, &provided);
    CHECK(provided >= wanted && names[1]);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    while (*++names) {
        size_t at = 0;
        while (strcmp(cases[at].name, *names))
            if (++at == count) FAIL("there is no case %s", *names);
        cases[at].run();
    }
    return MPI_Finalize();
}
