/* Counts what each process holds on each GPU, in a file that all of them map.
 *
 * A process has a seat in the file for as long as it holds the lock on that seat's byte. So the
 * memory of one that is killed is free again at once.
 */
#include "simulator.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>

static struct seat { long pid; size_t held[MOST_GPUS], unused[MOST_GPUS]; } *seats, *mine;
static int ledger = -1;
static size_t more_margin, workspace_doubt;
static bool has_used_the_margin;

/* Returns -1 if it fails, and otherwise the kind of lock that F_GETLK has found. */
static int lock_byte(int command, short kind, int byte) {
    struct flock lock = {.l_type = kind, .l_start = byte, .l_len = 1};
    return fcntl(ledger, command, &lock) ? -1 : lock.l_type;
}

static void open_the_ledger(void) {
    LOCKED;
    if (seats) return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/ledger", session_folder());
    ledger = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (ledger >= 0 && !ftruncate(ledger, SEATS * sizeof *seats))
        seats = mmap(0, SEATS * sizeof *seats, PROT_READ | PROT_WRITE, MAP_SHARED, ledger, 0);
    if (!seats || seats == MAP_FAILED) {
        dprintf(2, "pytest-memleak: the simulated GPU cannot use %s: %m\n", path);
        abort();
    }
}

void take_a_seat(void) {
    open_the_ledger();
    for (int seat = 0; seat < SEATS; seat++) {
        if (lock_byte(F_SETLK, F_WRLCK, seat) < 0) continue;
        *(mine = seats + seat) = (struct seat){.pid = getpid()};
        return;
    }
    dprintf(2, "pytest-memleak: at most %d processes can use the simulated GPUs\n", SEATS);
    abort();
}

static size_t held_by(int seat, int gpu) {
    open_the_ledger();
    size_t held = seats[seat].held[gpu];
    return held && (seats[seat].pid == getpid() || lock_byte(F_GETLK, F_WRLCK, seat) != F_UNLCK) ? held : 0;
}

size_t free_on(int gpu) {
    size_t held = 0;
    for (int seat = 0; seat < SEATS; seat++) held += held_by(seat, gpu);
    return model()->capacity - held;
}

/* A real driver reports whole pieces. Without their unused parts, a small leak shows much sooner. */
size_t used_by(int seat, int gpu, long *pid) {
    size_t held = held_by(seat, gpu);
    *pid = seats[seat].pid;
    return held && !has_quirk("whole-pieces") ? held - seats[seat].unused[gpu] : held;
}

void add_unused(int gpu, long bytes) { mine->unused[gpu] += bytes; }

/* A real GPU may have this much less room than the simulated one. */
static size_t margin(void) { return model()->margin + more_margin + workspace_doubt; }

void add_to_the_margin(size_t bytes) { more_margin += bytes; }

/* Notes that a library may really take `doubt` bytes more from torch's allocator than we said. */
void note_a_workspace(const char *library, size_t doubt) {
    LOCKED;
    if (doubt <= workspace_doubt) return;
    workspace_doubt = doubt;
    report("{\"type\": \"Workspace\", \"library\": \"%s\", \"bytes\": %zu}\n", library, doubt);
}

/* Whether a request would be this process's first to leave less than the margin free. */
bool is_first_in_the_margin(int gpu, size_t bytes) {
    return !has_used_the_margin && bytes + margin() > free_on(gpu);
}

int charge(int gpu, long bytes) {
    LOCKED;
    lock_byte(F_SETLKW, F_WRLCK, SEATS);
    long left = (long)free_on(gpu) - bytes;
    if (left >= 0) mine->held[gpu] += bytes;
    lock_byte(F_SETLK, F_UNLCK, SEATS);
    if (left < 0) return FULL;
    if (bytes > 0 && left < (long)margin() && !has_used_the_margin) {
        has_used_the_margin = true;
        report("{\"type\": \"Tight\", \"gpu\": %d, \"margin\": %zu}\n", gpu, margin());
    }
    return OK;
}
