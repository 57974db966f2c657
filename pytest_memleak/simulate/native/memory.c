/* Hands out device addresses and pinned memory. A run of pieces holds one large block, or many
 * small ones. As on a real card, the host cannot touch a device's addresses. */
#include "simulator.h"

#include <dlfcn.h>
#include <sys/mman.h>

#define PIECES (SPACE / PIECE)
#define ALIGNMENT 512
#define POOL_PIECE (32 * MIB) /* The pool of cudaMallocAsync grows by this much. */
#define MOST_PINNED (1 << 16)

char *first_address;
static struct piece { uint32_t run, blocks, filled; uint8_t is_taken, is_charged, device; } *pieces;
static struct piece *filling[MOST_GPUS][2]; /* where small blocks go, charged or not */
static uint32_t *block_sizes;

void reserve_addresses(void) {
    char *at = mmap(0, SPACE + PIECE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (at == MAP_FAILED) {
        dprintf(2, "pytest-memleak: the simulated GPU needs 8 TiB of addresses; is `ulimit -v` set?\n");
        abort();
    }
    first_address = (char *)ROUND_UP((size_t)at, PIECE);
    pieces = reserve_zeros(PIECES * sizeof *pieces);
    block_sizes = reserve_zeros(SPACE / ALIGNMENT * sizeof *block_sizes);
}

bool is_on_a_device(const void *at) { return first_address && (size_t)((char *)at - first_address) < SPACE; }
static struct piece *piece_of(const void *at) { return pieces + ((char *)at - first_address) / PIECE; }
static char *address_of(const struct piece *piece) { return first_address + (piece - pieces) * PIECE; }

/* Returns where it is noted how many of a block's bytes lie in its last piece. */
static uint32_t *last_bytes(const void *at) { return block_sizes + ((char *)at - first_address) / ALIGNMENT; }
static size_t size_of(const void *at) { return (piece_of(at)->run - 1) * PIECE + *last_bytes(at); }

static struct piece *take_pieces(size_t bytes, bool is_charged) {
    size_t run = ROUND_UP(bytes, PIECE) / PIECE, end = 0;
    for (size_t found = 0; found < run; end++) {
        if (end >= PIECES) return 0;
        found = pieces[end].is_taken ? 0 : found + 1;
        if (pieces[end].run) end += pieces[end].run - 1;
    }
    if (is_charged && charge(gpu_of[current_device], run * PIECE)) return 0;
    if (is_charged) add_unused(gpu_of[current_device], run * PIECE);
    struct piece *first = pieces + end - run;
    for (size_t i = 0; i < run; i++) first[i] = (struct piece){.is_taken = true, .device = current_device};
    first->run = run, first->is_charged = is_charged;
    return first;
}

int allocate(void **at, size_t bytes, bool is_charged) {
    LOCKED;
    TRY(open_context(current_device));
    *at = 0;
    if (!bytes) return OK;
    if (bytes > SPACE) TRY(FULL);
    struct piece **small = &filling[current_device][is_charged], *piece = *small;
    if (bytes > MIB || !piece || piece->filled + bytes > PIECE) piece = take_pieces(bytes, is_charged);
    if (!piece) TRY(FULL);
    *at = address_of(piece) + piece->filled;
    piece->blocks++;
    *last_bytes(*at) = (bytes - 1) % PIECE + 1;
    if (is_charged) add_unused(gpu_of[current_device], -(long)bytes);
    if (bytes <= MIB) (*small = piece)->filled += ROUND_UP(bytes, ALIGNMENT);
    return OK;
}

/* After a refusal, torch's allocator gives back its cache and asks again. */
static bool will_ask_again(void *caller) {
    return !getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") && !capture_id && is_in_library(caller, "libc10_cuda");
}

/* A cache may fill any GPU. So the margin is granted only to a request that is made again. */
int cudaMalloc(void **at, size_t bytes) {
    static PER_THREAD size_t refused;
    TRY(open_context(current_device));
    bool is_refused = bytes != refused && is_first_in_the_margin(gpu_of[current_device], bytes) &&
                      will_ask_again(__builtin_return_address(0));
    refused = is_refused ? bytes : 0;
    return is_refused ? last_error = FULL : allocate(at, bytes, true);
}

int cudaFree(void *at) {
    LOCKED;
    if (!at) return open_context(current_device);
    if (!is_on_a_device(at) || !piece_of(at)->blocks) TRY(INVALID);
    struct piece *piece = piece_of(at), **small = &filling[piece->device][piece->is_charged];
    long gpu = gpu_of[piece->device], whole = piece->run * PIECE;
    if (piece->is_charged) add_unused(gpu, size_of(at));
    simulator_forget(at, size_of(at));
    if (--piece->blocks) return OK;
    if (*small == piece) *small = 0;
    if (piece->is_charged) charge(gpu, -whole), add_unused(gpu, -whole);
    memset(piece, 0, piece->run * sizeof *piece);
    return OK;
}

/* torch's allocator tells its profiler of each block that it hands out or takes back. We listen in,
 * so that a new tensor is blank however it was made. build.py checks that torch has this function. */
void note_a_block(char *at, long bytes, size_t allocated, size_t reserved, short device) __asm__(BLOCK_NOTICE);

void note_a_block(char *at, long bytes, size_t allocated, size_t reserved, short device) {
    static __typeof__(note_a_block) *real;
    if (!real) real = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), BLOCK_NOTICE);
    if (bytes < 0) simulator_forget(at, -bytes);
    real(at, bytes, allocated, reserved, device);
}

int cudaMemGetInfo(size_t *left, size_t *all) {
    TRY(open_context(current_device));
    *left = free_on(gpu_of[current_device]), *all = model()->capacity;
    return OK;
}

/* ---- Copies. operators.py carries the values of tensors, so none are carried here. What a kernel
 * reads back for itself is zero, which as a count or a size is always valid. */

int cudaMemset(char *at, int value, size_t bytes) {
    if (is_on_a_device(at)) simulator_forget(at, bytes);
    else memset(at, value, bytes);
    return OK;
}

static PER_THREAD int expected_reads;
void simulator_expect_reads(int change) { expected_reads += change; }

int cudaMemcpy(char *to, const char *from, size_t bytes) {
    static bool has_reported;
    if (bytes && is_on_a_device(from) && !is_on_a_device(to) && !expected_reads && !has_reported) {
        has_reported = true;
        report("{\"type\": \"MadeUp\", \"use\": \"kernel\", \"file\": \"\", \"line\": 0}\n");
    }
    if (is_on_a_device(to) || is_on_a_device(from)) return cudaMemset(to, 0, bytes);
    memmove(to, from, bytes);
    return OK;
}

int cudaMemsetAsync(char *at, int value, size_t bytes) { return cudaMemset(at, value, bytes); }
int cudaMemcpyAsync(char *to, const char *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }

int cudaMemcpyPeerAsync(char *to, int to_device, const char *from, int from_device, size_t bytes) {
    return cudaMemcpy(to, from, bytes);
}

int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t pitch, size_t width, size_t rows) {
    for (size_t row = 0; row < rows; row++) cudaMemcpy(to + row * to_pitch, from + row * pitch, width);
    return OK;
}

/* ---- Pinned memory is the job's own host memory. The driver maps it as shared pages. */

static struct { char *at; size_t bytes; } pinned[MOST_PINNED];
static int pinned_count;

static int find_pinned(const char *at) {
    for (int i = pinned_count; i--;)
        if (at >= pinned[i].at && at < pinned[i].at + pinned[i].bytes) return i;
    return -1;
}

int cudaHostRegister(void *at, size_t bytes) {
    LOCKED;
    TRY(open_context(current_device));
    if (pinned_count == MOST_PINNED) TRY(FULL);
    pinned[pinned_count].at = at, pinned[pinned_count++].bytes = bytes;
    return OK;
}

int cudaHostUnregister(void *at) {
    LOCKED;
    int i = find_pinned(at);
    if (i < 0) TRY(INVALID);
    pinned[i] = pinned[--pinned_count];
    return OK;
}

int cudaHostAlloc(void **at, size_t bytes) {
    int kind = has_quirk("private-pinned") ? MAP_PRIVATE : MAP_SHARED;
    *at = mmap(0, bytes ?: 1, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return *at == MAP_FAILED ? last_error = FULL : cudaHostRegister(*at, bytes ?: 1);
}

int cudaMallocHost(void **at, size_t bytes) { return cudaHostAlloc(at, bytes); }

int cudaFreeHost(void *at) {
    LOCKED;
    int i = find_pinned(at);
    if (i >= 0) munmap(at, pinned[i].bytes);
    return at ? cudaHostUnregister(at) : OK;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *at) {
    LOCKED;
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = -2};
    if (is_on_a_device(at))
        *out = (struct cudaPointerAttributes){cudaMemoryTypeDevice, piece_of(at)->device, at};
    else if (find_pinned(at) >= 0)
        *out = (struct cudaPointerAttributes){cudaMemoryTypeHost, current_device, at, at};
    return OK;
}

/* ---- backend:cudaMallocAsync. The fields of a pool are in the order of its attributes. */

static struct pool { size_t reserved, most_reserved, used, most_used; } pools[MOST_GPUS];

int cudaDeviceGetDefaultMemPool(struct pool **pool, int device) { *pool = pools + device; return open_context(device); }

int cudaMallocAsync(void **at, size_t bytes) {
    LOCKED;
    TRY(open_context(current_device));
    struct pool *pool = pools + current_device;
    size_t needed = ROUND_UP(pool->used + bytes, POOL_PIECE);
    if (needed > pool->reserved) {
        TRY(charge(gpu_of[current_device], needed - pool->reserved));
        pool->reserved = needed;
    }
    TRY(allocate(at, bytes, false));
    pool->used += bytes;
    pool->most_used = LARGER(pool->used, pool->most_used);
    pool->most_reserved = LARGER(pool->reserved, pool->most_reserved);
    return OK;
}

int cudaFreeAsync(void *at) {
    LOCKED;
    if (!is_on_a_device(at)) TRY(INVALID);
    pools[piece_of(at)->device].used -= size_of(at);
    return cudaFree(at);
}

int cudaMemPoolTrimTo(struct pool *pool) {
    LOCKED;
    size_t needed = ROUND_UP(pool->used, POOL_PIECE);
    charge(gpu_of[pool - pools], needed - pool->reserved);
    pool->reserved = needed;
    return OK;
}

int cudaMemPoolGetAttribute(struct pool *pool, int attribute, size_t *value) {
    if (attribute < cudaMemPoolAttrReservedMemCurrent) return missing("this attribute of a memory pool");
    *value = ((size_t *)pool)[attribute - cudaMemPoolAttrReservedMemCurrent];
    return OK;
}

int cudaMemPoolSetAttribute(struct pool *pool, int attribute) {
    if (attribute == cudaMemPoolAttrReservedMemHigh) pool->most_reserved = pool->reserved;
    if (attribute == cudaMemPoolAttrUsedMemHigh) pool->most_used = pool->used;
    return OK;
}

int cudaDeviceGetGraphMemAttribute(int device, int attribute, size_t *value) { *value = 0; return OK; }
SUCCEEDS(cudaDeviceSetGraphMemAttribute)
SUCCEEDS(cudaMemPoolSetAccess)
