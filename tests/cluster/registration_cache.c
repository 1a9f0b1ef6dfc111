/* A registration cache like MVAPICH2's, to be preloaded. It hears of munmap, and not of madvise,
   which is watched here only to know when an entry has lost its pages. */
#define _GNU_SOURCE
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST = 1 << 16 };
static struct { char *start, *end; int has_lost_pages; } entries[MOST];
static int count;

/* The test sets the first, and reads the others. */
int (*real_isend)(void *, long, long, long, long, long, void *);
int removals, stale_sends;

static int overlaps(int at, char *start, size_t nbytes) {
    return entries[at].start < start + nbytes && start < entries[at].end;
}

int MPI_Isend(void *buffer, int nbytes, long type, long peer, long tag, long comm, void *request) {
    for (int at = 0; at < count; at++)
        stale_sends += overlaps(at, buffer, nbytes) && entries[at].has_lost_pages;
    int at = __sync_fetch_and_add(&count, 1);
    entries[at].start = buffer;
    entries[at].end = (char *)buffer + nbytes;
    return real_isend(buffer, nbytes, type, peer, tag, comm, request);
}

int munmap(void *start, size_t nbytes) {
    for (int at = 0; at < count; at++)
        if (overlaps(at, start, nbytes))
            entries[at].start = entries[at].end = NULL;
    return syscall(SYS_munmap, start, nbytes);
}

int madvise(void *start, size_t nbytes, int advice) {
    for (int at = 0; at < count; at++)
        if (advice == MADV_REMOVE && overlaps(at, start, nbytes))
            removals += entries[at].has_lost_pages = 1;
    return syscall(SYS_madvise, start, nbytes, advice);
}
