/* Keeps the bytes of small tensors, and for each byte its `state`.
 *
 * Both lie in one sparse file that is never mapped, so they are not resident in the job. A byte is
 * at its address's offset, and its state is SPACE further on.
 */
#include "simulator.h"

#include <fcntl.h>
#include <sys/mman.h>

#define PAGE 4096
#define CHUNK (4 * PAGE)
/* A job that keeps ever more tensors must not fill the host. Small ones get further room. */
#define MOST_BYTES (128 * MIB)
#define MOST_BYTES_IF_SMALL (384 * MIB)
#define SMALL_BYTES (64 * 1024)

static int store;
/* These have a bit for each page: it may have values, and it may have filled ones. */
static uint64_t *has_values, *has_filled;
static size_t pages_in_use, filled_from = SIZE_MAX, filled_to;

void open_the_store(void) {
    store = memfd_create("simulated-gpu", MFD_CLOEXEC);
    if (store < 0 || ftruncate(store, 2 * SPACE)) {
        dprintf(2, "pytest-memleak: the simulated GPU cannot make its store of values: %m\n");
        abort();
    }
    has_values = reserve_zeros(SPACE / PAGE / 8);
    has_filled = reserve_zeros(SPACE / PAGE / 8);
}

static void load(void *to, size_t bytes, size_t offset) {
    if (pread(store, to, bytes, offset) != (ssize_t)bytes) abort();
}

static void save(const void *from, size_t bytes, size_t offset) {
    if (pwrite(store, from, bytes, offset) != (ssize_t)bytes) abort();
}

/* Returns the first page from `page` on whose bit is set, or `end`. */
static size_t next_set(const uint64_t *bits, size_t page, size_t end) {
    for (; page < end; page = (page | 63) + 1) {
        uint64_t rest = bits[page / 64] >> page % 64;
        if (rest) return SMALLER(page + __builtin_ctzll(rest), end);
    }
    return end;
}

/* Sets or clears a page's bit, and returns whether that has changed it. */
static bool change(uint64_t *bits, size_t page, bool value) {
    bool differs = (bits[page / 64] >> page % 64 & 1) != value;
    if (differs) bits[page / 64] ^= 1ull << page % 64;
    return differs;
}

static size_t end_page(size_t offset, size_t bytes) { return ROUND_UP(offset + bytes, PAGE) / PAGE; }

/* A range that has some values, but not only known ones, is GUESSED. */
int simulator_state(const char *at, size_t bytes) {
    if (!bytes) return KNOWN;
    LOCKED;
    size_t offset = at - first_address, end = end_page(offset, bytes);
    if (!is_on_a_device(at) || next_set(has_values, offset / PAGE, end) == end) return BLANK;
    uint8_t states[CHUNK], lowest = KNOWN, highest = BLANK;
    for (size_t done = 0, n; done < bytes; done += n) {
        load(states, n = SMALLER(bytes - done, CHUNK), SPACE + offset + done);
        for (size_t i = 0; i < n; i++)
            lowest = SMALLER(lowest, states[i]), highest = LARGER(highest, states[i]);
    }
    return highest == BLANK ? BLANK : LARGER(lowest, GUESSED);
}

/* A blank byte reads as zero. */
void simulator_read(const char *at, size_t bytes, char *out) {
    LOCKED;
    size_t offset = at - first_address;
    uint8_t states[CHUNK];
    for (size_t done = 0, n; done < bytes; done += n) {
        load(out + done, n = SMALLER(bytes - done, CHUNK), offset + done);
        load(states, n, SPACE + offset + done);
        for (size_t i = 0; i < n; i++) out[done + i] = states[i] == BLANK ? 0 : out[done + i];
    }
}

/* If `chosen` is given, it says for each item of `item` bytes whether to write it. */
void simulator_write(char *at, size_t bytes, const char *in, int state, const bool *chosen, size_t item) {
    LOCKED;
    if (!bytes || !is_on_a_device(at)) return;
    if (state == BLANK || pages_in_use * PAGE > (bytes > SMALL_BYTES ? MOST_BYTES : MOST_BYTES_IF_SMALL))
        return simulator_forget(at, bytes);
    size_t offset = at - first_address, end = end_page(offset, bytes);
    char values[CHUNK], states[CHUNK];
    for (size_t done = 0, n; done < bytes; done += n) {
        n = SMALLER(bytes - done, CHUNK);
        if (chosen) {
            load(values, n, offset + done), load(states, n, SPACE + offset + done);
            for (size_t i = 0; i < n; i++)
                if (chosen[(done + i) / item]) values[i] = in[done + i], states[i] = state;
        } else {
            memset(states, state, n);
        }
        save(chosen ? values : in + done, n, offset + done), save(states, n, SPACE + offset + done);
    }
    for (size_t page = offset / PAGE; page < end; page++) {
        pages_in_use += change(has_values, page, true);
        if (state == FILLED) change(has_filled, page, true);
    }
    if (state == FILLED) filled_from = SMALLER(filled_from, offset / PAGE), filled_to = LARGER(filled_to, end);
}

static void drop_pages(size_t first, size_t end) {
    for (size_t half = 0; half <= SPACE; half += SPACE)
        fallocate(store, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, half + first * PAGE, (end - first) * PAGE);
}

void simulator_forget(char *at, size_t bytes) {
    static const char blanks[PAGE];
    LOCKED;
    if (!bytes || !is_on_a_device(at)) return;
    size_t offset = at - first_address, end = end_page(offset, bytes), first_whole = SIZE_MAX, last_whole = 0;
    for (size_t page = offset / PAGE; (page = next_set(has_values, page, end)) < end; page++) {
        size_t from = LARGER(offset, page * PAGE), to = SMALLER(offset + bytes, (page + 1) * PAGE);
        if (to - from < PAGE) {
            save(blanks, to - from, SPACE + from);
            continue;
        }
        pages_in_use -= change(has_values, page, false);
        change(has_filled, page, false);
        first_whole = SMALLER(first_whole, page), last_whole = page;
    }
    if (first_whole <= last_whole) drop_pages(first_whole, last_whole + 1);
}

/* A kernel that is not torch's may have written its results into any filled buffer. */
void distrust_filled_values(void) {
    LOCKED;
    uint8_t states[PAGE];
    for (size_t page = filled_from; (page = next_set(has_filled, page, filled_to)) < filled_to; page++) {
        load(states, PAGE, SPACE + page * PAGE);
        for (size_t i = 0; i < PAGE; i++) states[i] = states[i] == FILLED ? GUESSED : states[i];
        save(states, PAGE, SPACE + page * PAGE);
        change(has_filled, page, false);
    }
    filled_from = SIZE_MAX, filled_to = 0;
}
