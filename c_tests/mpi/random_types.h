/* Random nested datatypes. */
#pragma once
#include "job.h"

/* Ranks that begin with the same seed draw the same numbers. */
static uint64_t seed;

static inline int below(int limit) {
    seed = seed * 6364136223846793005ull + 1442695040888963407ull;
    return (int)((seed >> 33) % (unsigned)limit);
}

static inline MPI_Aint extent_of(MPI_Datatype type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return extent;
}

static inline int size_of(MPI_Datatype type) {
    int size;
    MPI_Type_size(type, &size);
    return size;
}

/* The same type, with bounds that begin `slack` bytes before its data and end with it. It frees its argument. */
static inline MPI_Datatype bounded(MPI_Datatype type, int slack) {
    MPI_Aint lower, extent;
    MPI_Datatype made;
    MPI_Type_get_true_extent(type, &lower, &extent);
    MPI_Type_create_resized(type, lower - slack, extent + slack, &made);
    MPI_Type_free(&type);
    return made;
}

/* No two bytes of it, or of an array of it, overlap. Its elements are of one type, or with
 * MPI_DATATYPE_NULL of several. Complex types are left out, as 5.0.11 packs some wrongly. */
static inline MPI_Datatype random_type(int depth, MPI_Datatype element) {
    enum { MOST = 12 };
    MPI_Datatype made, basic[] = {MPI_BYTE, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_DOUBLE_INT, MPI_SHORT_INT};
    if (!depth) return MPI_Type_dup(element == MPI_DATATYPE_NULL ? basic[below(COUNT(basic))] : element, &made), made;
    MPI_Datatype inner = random_type(below(depth), element), fields[MOST];
    MPI_Aint places[MOST], next = below(40) - 20, extent = extent_of(inner);
    int lengths[MOST], count = 1 + below(below(2) ? 3 : MOST), block = 1 + below(below(3) ? 3 : 20);
    switch (below(6)) {
    case 0: MPI_Type_contiguous(count, inner, &made); break;
    case 1: MPI_Type_vector(count, block, (block + 1 + below(3)) * (below(4) ? 1 : -1), inner, &made); break;
    case 2: MPI_Type_create_hvector(count, block, block * extent + below(9), inner, &made); break;
    case 3:
        for (int at = count; at--;) {
            lengths[at] = at ? below(4) : 1, places[at] = next;
            next += lengths[at] * extent + below(12);
        }
        MPI_Type_create_hindexed(count, lengths, places, inner, &made);
        break;
    case 4:
        MPI_Type_create_subarray(2, (int[]){count + 2, block + 1}, (int[]){count, block}, (int[]){below(3), below(2)},
                                 below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, inner, &made);
        break;
    default:
        count = 1 + count % 4;
        for (int at = 0; at < count; at++) {
            MPI_Aint lower, width;
            fields[at] = random_type(below(depth), element);
            MPI_Type_get_extent(fields[at], &lower, &width);
            lengths[at] = 1 + below(3), places[at] = next - lower;
            next += lengths[at] * width + below(2) * below(9);
        }
        MPI_Type_create_struct(count, lengths, places, fields, &made);
        while (count--) MPI_Type_free(&fields[count]);
    }
    MPI_Type_free(&inner);
    return bounded(made, below(2) * below(17));
}
