/* NCCL. Small values really travel between ranks, as files in the session's folder, since sizes,
 * flags and pickled objects steer a job. For large ones, no rank waits for another. */
#include "simulator.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/random.h>

#define MOST_RANKS 1024
#define MOST_QUEUED 4096
/* store.py has the same limits. */
#define MOST_FLOATS (1 << 16)
#define MOST_BYTES (16 * MIB)
/* Published errors of jobs on several GPUs show contexts that are 480 to 940 MiB larger. */
#define BUFFERS (480 * MIB)
#define BUFFERS_DOUBT (460 * MIB)
#define TIMEOUT_MICROSECONDS (600 * 1000000l) /* torch's own default */

enum { SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { SUM, PRODUCT, MAX, MIN, MEAN, UNKNOWN_REDUCTION };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum { EVERYONE = -1, NOBODY = -2, NO_COLOR = -1 };

typedef struct { uint64_t number; char padding[120]; } UniqueId;
struct member { int pid, gpu, color, key; };

struct communicator {
    uint64_t id, splits;
    int ranks, rank, device;
    volatile bool is_aborted;
    struct member members[MOST_RANKS];
    uint32_t sent[MOST_RANKS], received[MOST_RANKS]; /* counts of messages */
};

/* Every collective is some sends and then some receives. With slots, each peer has a part of its own. */
struct transfer {
    struct communicator *group;
    const char *from;
    char *to;
    size_t count;
    int type, sends_to, receives_from, reduction;
    bool sends_slots, receives_slots, reduces;
};

static char last_failure[160];

static int fail(int code, const char *format, int rank) {
    snprintf(last_failure, sizeof last_failure, format, rank);
    return code;
}

const char *ncclGetLastError(void) { return *last_failure ? last_failure : last_missing; }

/* ---- Messages. Each is a file that begins with the state of its bytes. */

static void name_message(char *path, const struct communicator *group, int from, int to, uint32_t number) {
    snprintf(path, PATH_MAX, "%s/messages/%lx-%d-%d-%u", session_folder(), group->id, from, to, number);
}

static int send_message(struct communicator *group, int peer, uint8_t state, const void *data, size_t bytes) {
    char path[PATH_MAX], draft[PATH_MAX + 8];
    name_message(path, group, group->rank, peer, group->sent[peer]++);
    snprintf(draft, sizeof draft, "%s.new", path);
    int file = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    bool is_written = file >= 0 && write(file, &state, 1) == 1 &&
                      (state == BLANK || write(file, data, bytes) == (ssize_t)bytes);
    if (file >= 0) close(file);
    return is_written && !rename(draft, path) ? OK : fail(SYSTEM_ERROR, "Cannot write to rank %d.", peer);
}

/* Makes every collective fail that is waiting for a peer at this moment. */
static volatile int times_ended;
void simulator_end_waits(void) { times_ended++; }

static int receive_message(struct communicator *group, int peer, uint8_t *state, void *data, size_t bytes) {
    char path[PATH_MAX];
    name_message(path, group, peer, group->rank, group->received[peer]++);
    int file, pid = group->members[peer].pid, ended_before = times_ended;
    for (long waited = 0, pause = 50;; waited += pause, pause = SMALLER(2 * pause, 2000)) {
        bool has_ended = pid && kill(pid, 0);
        if ((file = open(path, O_RDONLY | O_CLOEXEC)) >= 0) break;
        if (has_ended) return fail(REMOTE_ERROR, "Rank %d has ended.", peer);
        if (group->is_aborted || times_ended != ended_before || waited > TIMEOUT_MICROSECONDS)
            return fail(REMOTE_ERROR, "Rank %d did not join the collective.", peer);
        usleep(pause);
    }
    char extra;
    bool fits = read(file, state, 1) == 1 &&
                (*state == BLANK || (read(file, data, bytes) == (ssize_t)bytes && !read(file, &extra, 1)));
    close(file), unlink(path);
    return fits ? OK : fail(INVALID_USAGE, "Rank %d is in a collective of another size.", peer);
}

/* ---- Transfers. */

static size_t bytes_of(const struct transfer *one) { return one->count * "\1\1\4\4\10\10\2\4\10\2\1\1"[one->type]; }
static bool includes(int choice, int peer) { return choice == EVERYONE || choice == peer; }

static bool is_carried(const struct transfer *one) {
    return one->type < FLOAT16 ? bytes_of(one) <= MOST_BYTES : one->count <= MOST_FLOATS;
}

#define REDUCE_AS(code, type) case code: \
    for (size_t i = 0; i < one->count; i++) { \
        type a = ((type *)total)[i], b = ((const type *)part)[i]; \
        a = how == PRODUCT ? a * b : how == MAX ? LARGER(a, b) : how == MIN ? SMALLER(a, b) : a + b; \
        ((type *)total)[i] = a / divisor; \
    } \
    return true;

/* Returns false for a type or a reduction that is not computed. */
static bool reduce(const struct transfer *one, void *total, const void *part, bool is_the_last) {
    int how = one->reduction, divisor = how == MEAN && is_the_last ? one->group->ranks : 1;
    switch (how < UNKNOWN_REDUCTION ? one->type : -1) {
        REDUCE_AS(INT8, int8_t) REDUCE_AS(UINT8, uint8_t) REDUCE_AS(INT32, int32_t) REDUCE_AS(UINT32, uint32_t)
        REDUCE_AS(INT64, int64_t) REDUCE_AS(UINT64, uint64_t) REDUCE_AS(FLOAT32, float) REDUCE_AS(FLOAT64, double)
    default: return false;
    }
}

static int send_all(const struct transfer *one, char *buffer) {
    size_t bytes = bytes_of(one);
    for (int peer = 0; peer < one->group->ranks; peer++) {
        if (!includes(one->sends_to, peer)) continue;
        const char *from = one->from + (one->sends_slots ? peer * bytes : 0);
        int state = simulator_state(from, bytes);
        if (state != BLANK) simulator_read(from, bytes, buffer);
        int code = send_message(one->group, peer, state, buffer, bytes);
        if (code) return code;
    }
    return OK;
}

static int receive_all(const struct transfer *one, char *buffer) {
    size_t bytes = bytes_of(one);
    char *total = buffer + ROUND_UP(bytes, 8);
    uint8_t state, worst = KNOWN;
    for (int peer = 0; peer < one->group->ranks; peer++) {
        if (!includes(one->receives_from, peer)) continue;
        int code = receive_message(one->group, peer, &state, one->reduces && !peer ? total : buffer, bytes);
        if (code) return code;
        worst = SMALLER(worst, state);
        if (!one->reduces) simulator_write(one->to + (one->receives_slots ? peer * bytes : 0), bytes, buffer, state, 0, 0);
        else if (peer && worst != BLANK && !reduce(one, total, buffer, peer == one->group->ranks - 1)) worst = BLANK;
    }
    if (one->reduces && one->receives_from != NOBODY) simulator_write(one->to, bytes, total, worst, 0, 0);
    return OK;
}

static int with_a_buffer(int (*move)(const struct transfer *, char *), const struct transfer *one) {
    size_t bytes = 2 * bytes_of(one) + 16;
    char *buffer = reserve_zeros(bytes);
    int code = move(one, buffer);
    munmap(buffer, bytes);
    return code;
}

/* ---- Groups. All that a group sends goes out before it waits for anything. */

static PER_THREAD struct transfer *queue;
static PER_THREAD int queued, depth;

static int run_the_queue(void) {
    int code = OK, count = queued;
    queued = 0;
    for (int i = 0; i < count && !code; i++) code = with_a_buffer(send_all, queue + i);
    for (int i = 0; i < count && !code; i++) code = with_a_buffer(receive_all, queue + i);
    return code;
}

static int submit(struct transfer one) {
    if (!is_carried(&one)) {
        size_t parts = one.receives_from == NOBODY ? 0 : one.receives_slots ? one.group->ranks : 1;
        simulator_forget(one.to, parts * bytes_of(&one));
        return OK;
    }
    if (!queue) queue = reserve_zeros(MOST_QUEUED * sizeof *queue);
    queue[queued++] = one;
    return depth && queued < MOST_QUEUED ? OK : run_the_queue();
}

int ncclGroupStart(void) { depth++; return OK; }
int ncclGroupEnd(void) { return --depth ? OK : run_the_queue(); }

#define SUBMIT(...) return submit((struct transfer){group, from, to, count, type, __VA_ARGS__})
#define IF_ROOT(choice) (group->rank == root ? choice : NOBODY)

/* torch lets go of DDP's first buckets only once its watchdog, which looks every 100 ms, has seen
   them reduced. A real first step gives it that time. DDP broadcasts before it makes new ones. */
static bool has_reduced;
static void wait_once_for_the_watchdog(void) {
    static bool has_waited;
    if (has_reduced && !has_waited) has_waited = true, usleep(250000);
}

int ncclAllReduce(char *from, char *to, size_t count, int type, int how, struct communicator *group) {
    has_reduced |= count > 1024;
    SUBMIT(EVERYONE, EVERYONE, how, .reduces = true);
}
int ncclReduce(char *from, char *to, size_t count, int type, int how, int root, struct communicator *group) {
    SUBMIT(root, IF_ROOT(EVERYONE), how, .reduces = true);
}
int ncclReduceScatter(char *from, char *to, size_t count, int type, int how, struct communicator *group) {
    SUBMIT(EVERYONE, EVERYONE, how, .reduces = true, .sends_slots = true);
}
int ncclBroadcast(char *from, char *to, size_t count, int type, int root, struct communicator *group) {
    wait_once_for_the_watchdog();
    SUBMIT(IF_ROOT(EVERYONE), root);
}
int ncclBcast(char *at, size_t count, int type, int root, struct communicator *group) {
    return ncclBroadcast(at, at, count, type, root, group);
}
int ncclAllGather(char *from, char *to, size_t count, int type, struct communicator *group) {
    SUBMIT(EVERYONE, EVERYONE, .receives_slots = true);
}
int ncclGather(char *from, char *to, size_t count, int type, int root, struct communicator *group) {
    SUBMIT(root, IF_ROOT(EVERYONE), .receives_slots = true);
}
int ncclAlltoAll(char *from, char *to, size_t count, int type, struct communicator *group) {
    SUBMIT(EVERYONE, EVERYONE, .sends_slots = true, .receives_slots = true);
}
int ncclSend(char *from, size_t count, int type, int peer, struct communicator *group) {
    return submit((struct transfer){group, from, 0, count, type, peer, NOBODY});
}
int ncclRecv(char *to, size_t count, int type, int peer, struct communicator *group) {
    return submit((struct transfer){group, 0, to, count, type, NOBODY, peer});
}

GIVES(ncclRedOpCreatePreMulSum, int, UNKNOWN_REDUCTION)
SUCCEEDS(ncclRedOpDestroy)

/* ---- Communicators. */

int ncclGetUniqueId(UniqueId *id) {
    *id = (UniqueId){0};
    return getrandom(&id->number, sizeof id->number, 0) > 0 ? OK : SYSTEM_ERROR;
}

static int create(struct communicator **out, uint64_t id, int ranks, int rank, int device) {
    static bool has_buffers[MOST_GPUS], has_margin;
    LOCKED;
    if (ranks > MOST_RANKS) return missing("a communicator of more than 1,024 ranks");
    if (open_context(device)) return fail(SYSTEM_ERROR, "Device %d cannot be used.", device);
    if (ranks > 1 && !has_buffers[device]) {
        if (!has_margin) add_to_the_margin(BUFFERS_DOUBT), has_margin = true;
        if (charge(gpu_of[device], BUFFERS)) return fail(SYSTEM_ERROR, "CUDA error: out of memory on device %d", device);
        has_buffers[device] = true;
    }
    *out = reserve_zeros(sizeof **out);
    (*out)->id = id, (*out)->ranks = ranks, (*out)->rank = rank, (*out)->device = device;
    return OK;
}

/* Tells every member who this one is, and waits to hear the same of them. */
static int meet(struct communicator *group, int color, int key) {
    struct member own = {getpid(), gpu_of[group->device], color, key};
    uint8_t state;
    int code = OK;
    for (int peer = 0; peer < group->ranks && !code; peer++) code = send_message(group, peer, KNOWN, &own, sizeof own);
    for (int peer = 0; peer < group->ranks && !code; peer++)
        code = receive_message(group, peer, &state, group->members + peer, sizeof own);
    for (int peer = 0; peer < group->ranks && !code; peer++)
        if (peer != group->rank && group->members[peer].gpu == own.gpu)
            code = fail(INVALID_USAGE, "Duplicate GPU detected: rank %d is on the same one.", peer);
    return code;
}

int ncclCommInitRank(struct communicator **out, int ranks, UniqueId id, int rank) {
    return create(out, id.number, ranks, rank, current_device) ?: meet(*out, 0, 0);
}

int ncclCommInitRankConfig(struct communicator **out, int ranks, UniqueId id, int rank) {
    return ncclCommInitRank(out, ranks, id, rank);
}

int ncclCommInitRankScalable(struct communicator **out, int ranks, int rank, int count, UniqueId *ids) {
    return ncclCommInitRank(out, ranks, ids[0], rank);
}

int ncclCommInitAll(struct communicator **out, int ranks, const int *devices) {
    UniqueId id;
    int code = ncclGetUniqueId(&id);
    for (int rank = 0; rank < ranks && !code; rank++)
        code = create(out + rank, id.number, ranks, rank, devices ? devices[rank] : rank);
    return code;
}

int ncclCommSplit(struct communicator *parent, int color, int key, struct communicator **out) {
    int code = meet(parent, color, key), ranks = 0, rank = 0;
    uint64_t id = parent->id * 6364136223846793005ul + (++parent->splits << 32) + (uint32_t)color;
    *out = 0;
    if (code || color == NO_COLOR) return code;
    for (int peer = 0; peer < parent->ranks; peer++) {
        const struct member *other = parent->members + peer;
        ranks += other->color == color;
        rank += other->color == color && (other->key < key || (other->key == key && peer < parent->rank));
    }
    return create(out, id, ranks, rank, parent->device) ?: meet(*out, 0, 0);
}

int ncclCommAbort(struct communicator *group) { if (group) group->is_aborted = true; return OK; }
int ncclCommCount(const struct communicator *group, int *ranks) { *ranks = group->ranks; return OK; }
int ncclCommUserRank(const struct communicator *group, int *rank) { *rank = group->rank; return OK; }
GIVES_SECOND(ncclCommGetAsyncError, int, OK)
SUCCEEDS(ncclCommFinalize) SUCCEEDS(ncclCommDestroy) SUCCEEDS(ncclCommRegister) SUCCEEDS(ncclCommDeregister)
