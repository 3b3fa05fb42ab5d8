/* A window of any flavor, with displacements in bytes. */
#pragma once
#include "job.h"

enum flavor { CREATED, ALLOCATED, DYNAMIC, FLAVORS };

struct window {
    MPI_Win win;
    enum flavor flavor;
    char *own;
    /* The displacement at which each rank's memory begins. */
    MPI_Aint *start;
};

/* Its memory is zero on all ranks before any goes on. */
static inline struct window open_window(enum flavor flavor, size_t size) {
    struct window window = {.flavor = flavor, .start = calloc(ranks, sizeof(MPI_Aint))};
    MPI_Aint start = 0;
    if (flavor != ALLOCATED) window.own = malloc(size);
    if (flavor == CREATED) MPI_Win_create(window.own, size, 1, MPI_INFO_NULL, WORLD, &window.win);
    if (flavor == ALLOCATED) MPI_Win_allocate(size, 1, MPI_INFO_NULL, WORLD, &window.own, &window.win);
    if (flavor == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window.win);
        MPI_Win_attach(window.win, window.own, size);
        MPI_Get_address(window.own, &start);
    }
    memset(window.own, 0, size);
    MPI_Allgather(&start, 1, MPI_AINT, window.start, 1, MPI_AINT, WORLD);
    return window;
}

static inline void close_window(struct window *window) {
    MPI_Win_free(&window->win);
    if (window->flavor != ALLOCATED) free(window->own);
    free(window->start);
}

#define FOR_EACH_FLAVOR(window, size)                 \
    for (enum flavor each_ = 0; each_ < FLAVORS; each_++) \
        for (struct window window = open_window(each_, size); window.win != MPI_WIN_NULL; close_window(&window))
