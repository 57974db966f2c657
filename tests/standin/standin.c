/* A stand-in for the CUDA runtime, driver, cuBLAS, NCCL and NVML, under a real CUDA build of torch.
 *
 * Memory is accounted for and can be copied. Kernels do nothing. Everything is synchronous.
 * Nothing here calls malloc, so the stand-in is in none of the host's signals. See docs/cuda.md.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <driver_types.h>

#define MIB (1ul << 20)
#define PIECE (2 * MIB)        /* what the driver hands out at a time */
#define POOL_PIECE (32 * MIB)  /* and what cudaMallocAsync's pool takes */
#define CONTEXT (300 * MIB)
#define PIECES (1u << 17)
#define SPACE (PIECES * PIECE)
#define GPUS 3
#define SEATS 128
#define UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define TRY(call) do { int code_ = (call); if (code_) return last_error = code_; } while (0)

enum { OK, INVALID = 1, FULL = 2, FORKED = 3, OLD_DRIVER = 35, NO_DEVICE = 100, BAD_DEVICE = 101, UNSUPPORTED = 801 };

static __thread int last_error __attribute__((tls_model("initial-exec")));
static __thread int current __attribute__((tls_model("initial-exec")));
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED int held_ __attribute__((cleanup(unlock))) = pthread_mutex_lock(&mutex)

static const char *setting(const char *name, const char *usual) { return getenv(name) ?: usual; }
static size_t total(void) { return atol(setting("STANDIN_MIB", "8192")) * MIB; }
static void *token(void) { static size_t n; return (void *)(16 * __sync_add_and_fetch(&n, 4096)); }

int standin_missing(const char *name) {
    dprintf(2, "CUDA stand-in: %s is not provided\n", name);
    return last_error = UNSUPPORTED;
}

/* torch also loads the real runtime by its path. The tail call keeps the caller's search path. */
void *dlopen(const char *path, int flags) {
    void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    return real(path && strstr(path, "/libcudart.so.13") ? "libcudart.so.13" : path, flags);
}

/* ---- The ledger: what each process holds. A seat is taken while its byte of the file is locked. */

static struct seat { long pid; size_t used[GPUS]; } *seats, *mine;
static int ledger = -1;

static int lock_byte(int command, short type, int byte) {
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(ledger, command, &lock) ? -1 : lock.l_type;
}

static void open_ledger(void) {
    LOCKED;
    if (seats) return;
    ledger = open(setting("STANDIN_LEDGER", ""), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (ledger < 0 || ftruncate(ledger, SEATS * sizeof *seats)) {
        perror("CUDA stand-in: STANDIN_LEDGER");
        abort();
    }
    seats = mmap(0, SEATS * sizeof *seats, PROT_READ | PROT_WRITE, MAP_SHARED, ledger, 0);
}

static size_t held_by(int seat, int gpu) {
    size_t used = seats[seat].used[gpu];
    return used && (seats[seat].pid == getpid() || lock_byte(F_GETLK, F_WRLCK, seat) != F_UNLCK) ? used : 0;
}

static size_t free_on(int gpu) {
    size_t used = 0;
    for (int seat = 0; seat < SEATS; seat++) used += held_by(seat, gpu);
    return total() - used;
}

static int charge(int gpu, long bytes) {
    LOCKED;
    lock_byte(F_SETLKW, F_WRLCK, SEATS);
    int fits = bytes <= (long)free_on(gpu);
    if (fits) mine->used[gpu] += bytes;
    lock_byte(F_SETLK, F_UNLCK, SEATS);
    return fits ? OK : FULL;
}

/* ---- Devices and contexts. `gpu` is a card's own number, `device` its number in this process. */

int standin_contexts, standin_waits; /* counts, for the tests to read */
static int visible, gpu_of[GPUS], has_context[GPUS], store;
static pid_t started_in;
static char *base;

static void uuid_of(int gpu, char *text) { sprintf(text, "GPU-5ca1ab1e-0000-4000-8000-00000000000%d", gpu); }

static int start(void) {
    LOCKED;
    if (started_in) return started_in != getpid() ? FORKED : visible ? OK : NO_DEVICE;
    if (!strcmp(setting("STANDIN_DRIVER", ""), "old")) return OLD_DRIVER;
    started_in = getpid();
    for (const char *at = setting("CUDA_VISIBLE_DEVICES", "0,1,2"); visible < GPUS; at += 2) {
        if (*at < '0' || *at >= '0' + GPUS) break;
        gpu_of[visible++] = *at - '0';
        if (at[1] != ',') break;
    }
    open_ledger();
    for (int seat = 0; !mine; seat++) {
        if (seat == SEATS) abort();
        if (lock_byte(F_SETLK, F_WRLCK, seat) >= 0) *(mine = seats + seat) = (struct seat){getpid()};
    }
    /* As on a real card, the host cannot touch device addresses. The bytes live in a sparse file. */
    base = mmap(0, SPACE + PIECE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    store = open(setting("TMPDIR", "/tmp"), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (base == MAP_FAILED || store < 0 || ftruncate(store, 2 * SPACE)) {
        perror("CUDA stand-in: device memory");
        abort();
    }
    base = (char *)UP((size_t)base, PIECE);
    return visible ? OK : NO_DEVICE;
}

static int known(int device) { return start() ?: device < 0 || device >= visible ? BAD_DEVICE : OK; }

static int context(int device) {
    LOCKED;
    TRY(known(device));
    if (!has_context[device]) {
        TRY(charge(gpu_of[device], CONTEXT));
        standin_contexts++;
    }
    has_context[device] = 1;
    return OK;
}

int cudaGetDeviceCount(int *count) { *count = 0; TRY(start()); *count = visible; return OK; }
int cudaGetDevice(int *device) { TRY(start()); *device = current; return OK; }
int cudaSetDevice(int device) { TRY(context(device)); current = device; return OK; }
int cudaDriverGetVersion(int *version) { *version = 13000; return OK; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return OK; }
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return OK; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return OK; }
int cudaDeviceGetPCIBusId(char *id, int size, int device) {
    snprintf(id, size, "0000:%02X:00.0", gpu_of[device] + 1);
    return OK;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    TRY(known(device));
    *p = (struct cudaDeviceProp){
        .name = "Stand-in GPU", .totalGlobalMem = total(), .major = 8, .minor = 0, .warpSize = 32,
        .uuid = {{0x5c, 0xa1, 0xab, 0x1e, 0, 0, 0x40, 0, 0x80, [15] = gpu_of[device]}},
        .pciBusID = gpu_of[device] + 1, .multiProcessorCount = 108, .l2CacheSize = 40 * MIB,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = 166912, .sharedMemPerMultiprocessor = 167936,
        .unifiedAddressing = 1, .canMapHostMemory = 1, .memoryPoolsSupported = 1,
    };
    return OK;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    TRY(known(device));
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrMultiProcessorCount: *value = 108; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = 49152; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 166912; break;
    case cudaDevAttrMemoryPoolsSupported: *value = 1; break;
    default: *value = 0;
    }
    return OK;
}

int cudaGetLastError(void) { int code = last_error; last_error = OK; return code; }
int cudaPeekAtLastError(void) { return last_error; }
const char *cudaGetErrorString(int code) {
    switch (code) {
    case OK: return "no error";
    case INVALID: return "invalid argument";
    case FULL: return "out of memory";
    case FORKED: return "initialization error";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case BAD_DEVICE: return "invalid device ordinal";
    default: return "operation not supported";
    }
}
const char *cudaGetErrorName(int code) { return code == FULL ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown"; }

/* ---- Device memory. A run of pieces holds one large block, or many small ones. */

static struct piece { uint32_t run, blocks, filled; uint8_t taken, device, charged; } pieces[PIECES];
static struct piece *filling[GPUS][2];

static int on_device(const void *at) { return base && (char *)at >= base && (char *)at < base + SPACE; }
static off_t offset(const void *at) { return (char *)at - base; }

static struct piece *take(size_t bytes, int charged) {
    size_t run = UP(bytes, PIECE) / PIECE, end = 0;
    for (size_t found = 0; found < run; found = pieces[end++].taken ? 0 : found + 1)
        if (end == PIECES) return 0;
    if (charged && charge(gpu_of[current], run * PIECE)) return 0;
    struct piece *first = pieces + end - run;
    for (size_t i = 0; i < run; i++) first[i] = (struct piece){.taken = 1, .device = current};
    first->run = run, first->charged = charged;
    return first;
}

static int allocate(void **at, size_t bytes, int charged) {
    LOCKED;
    TRY(context(current));
    *at = 0;
    if (!bytes) return OK;
    if (bytes > SPACE) TRY(FULL);
    bytes = UP(bytes, 512);
    struct piece **small = &filling[current][charged], *piece = *small;
    if (bytes > MIB || !piece || piece->filled + bytes > PIECE) piece = take(bytes, charged);
    if (!piece) TRY(FULL);
    *at = base + (piece - pieces) * PIECE + piece->filled;
    piece->blocks++;
    if (bytes <= MIB) (*small = piece)->filled += bytes;
    return OK;
}

static void blank(off_t from, size_t bytes) { fallocate(store, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, bytes); }

int cudaMalloc(void **at, size_t bytes) { return allocate(at, bytes, 1); }
int cudaFree(void *at) {
    LOCKED;
    if (!at) return context(current);
    struct piece *piece = pieces + offset(at) / PIECE;
    if (!on_device(at) || !piece->blocks) TRY(INVALID);
    if (--piece->blocks) return OK;
    if (filling[piece->device][piece->charged] == piece) filling[piece->device][piece->charged] = 0;
    if (piece->charged) charge(gpu_of[piece->device], -(long)(piece->run * PIECE));
    blank((piece - pieces) * PIECE, piece->run * PIECE);
    memset(piece, 0, piece->run * sizeof *piece);
    return OK;
}

int cudaMemGetInfo(size_t *left, size_t *all) {
    TRY(context(current));
    *left = free_on(gpu_of[current]), *all = total();
    return OK;
}

int cudaMemcpy(char *to, const char *from, size_t bytes) {
    char buffer[1 << 16];
    for (size_t n; bytes; to += n, from += n, bytes -= n) {
        n = bytes < sizeof buffer ? bytes : sizeof buffer;
        if (on_device(from) && pread(store, buffer, n, offset(from)) < 0) TRY(INVALID);
        const char *source = on_device(from) ? buffer : from;
        if (!on_device(to)) memmove(to, source, n);
        else if (pwrite(store, source, n, offset(to)) < 0) TRY(INVALID);
    }
    return OK;
}
int cudaMemcpyAsync(char *to, const char *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaMemcpyPeerAsync(char *to, int a, const char *from, int b, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t pitch, size_t width, size_t rows) {
    for (size_t row = 0; row < rows; row++) TRY(cudaMemcpy(to + row * to_pitch, from + row * pitch, width));
    return OK;
}

int cudaMemset(char *at, int value, size_t bytes) {
    char buffer[1 << 12];
    if (!value && bytes > MIB && on_device(at)) return blank(offset(at), bytes), OK;
    memset(buffer, value, sizeof buffer);
    for (size_t n; bytes; at += n, bytes -= n) TRY(cudaMemcpy(at, buffer, n = bytes < sizeof buffer ? bytes : sizeof buffer));
    return OK;
}
int cudaMemsetAsync(char *at, int value, size_t bytes) { return cudaMemset(at, value, bytes); }

/* ---- Pinned memory. Shared anonymous pages ("/dev/zero (deleted)"), unless STANDIN_PINNED=private. */

static struct { char *at; size_t bytes; } pinned[1 << 16];
static int pinned_count;

static int find_pinned(const char *at) {
    for (int i = pinned_count; i--;)
        if (at >= pinned[i].at && at < pinned[i].at + pinned[i].bytes) return i;
    return -1;
}
int cudaHostRegister(void *at, size_t bytes) {
    LOCKED;
    TRY(context(current));
    if (pinned_count == sizeof pinned / sizeof *pinned) TRY(FULL);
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
    int kind = strcmp(setting("STANDIN_PINNED", ""), "private") ? MAP_SHARED : MAP_PRIVATE;
    *at = mmap(0, bytes ?: 1, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return *at == MAP_FAILED ? last_error = FULL : cudaHostRegister(*at, bytes ?: 1);
}
int cudaFreeHost(void *at) {
    LOCKED;
    int i = find_pinned(at);
    if (i >= 0) munmap(at, pinned[i].bytes);
    return at ? cudaHostUnregister(at) : OK;
}
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *at) {
    LOCKED;
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = -2};
    if (on_device(at))
        *out = (struct cudaPointerAttributes){cudaMemoryTypeDevice, pieces[offset(at) / PIECE].device, at};
    else if (find_pinned(at) >= 0)
        *out = (struct cudaPointerAttributes){cudaMemoryTypeHost, current, at, at};
    return OK;
}

/* ---- backend:cudaMallocAsync. A block's size is noted in the second half of the store. */

static struct pool { size_t reserved, most_reserved, used, most_used; } pools[GPUS];

int cudaDeviceGetDefaultMemPool(struct pool **pool, int device) { *pool = pools + device; return context(device); }
int cudaMallocAsync(void **at, size_t bytes) {
    LOCKED;
    TRY(context(current));
    struct pool *pool = pools + current;
    size_t needed = UP(pool->used + bytes, POOL_PIECE);
    if (needed > pool->reserved) {
        TRY(charge(gpu_of[current], needed - pool->reserved));
        pool->reserved = needed;
    }
    TRY(allocate(at, bytes, 0));
    if (*at && pwrite(store, &bytes, sizeof bytes, SPACE + offset(*at) / 64) < 0) TRY(INVALID);
    pool->used += bytes;
    if (pool->used > pool->most_used) pool->most_used = pool->used;
    if (pool->reserved > pool->most_reserved) pool->most_reserved = pool->reserved;
    return OK;
}
int cudaFreeAsync(void *at) {
    LOCKED;
    size_t bytes;
    if (!on_device(at) || pread(store, &bytes, sizeof bytes, SPACE + offset(at) / 64) < 0) TRY(INVALID);
    pools[pieces[offset(at) / PIECE].device].used -= bytes;
    return cudaFree(at);
}
int cudaMemPoolTrimTo(struct pool *pool) {
    LOCKED;
    charge(gpu_of[pool - pools], UP(pool->used, POOL_PIECE) - pool->reserved);
    pool->reserved = UP(pool->used, POOL_PIECE);
    return OK;
}
int cudaMemPoolGetAttribute(struct pool *pool, int attribute, size_t *value) {
    if (attribute < cudaMemPoolAttrReservedMemCurrent) TRY(UNSUPPORTED);
    *value = (&pool->reserved)[attribute - cudaMemPoolAttrReservedMemCurrent];
    return OK;
}
int cudaMemPoolSetAttribute(struct pool *pool, int attribute) {
    if (attribute == cudaMemPoolAttrReservedMemHigh) pool->most_reserved = pool->reserved;
    if (attribute == cudaMemPoolAttrUsedMemHigh) pool->most_used = pool->used;
    return OK;
}
int cudaDeviceGetGraphMemAttribute(int device, int attribute, size_t *value) { *value = 0; return OK; }

/* ---- The driver: contexts, and the calls behind expandable_segments. A handle is size + device. */

int cuInit(void) { return start(); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGet(int *device, int index) { *device = index; return known(index); }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }
int cuGetErrorString(int code, const char **text) { *text = cudaGetErrorString(code); return OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0, *active = has_context[device];
    return known(device);
}
int cuDevicePrimaryCtxRetain(int **handle, int device) { *handle = has_context + device; return context(device); }
int cuCtxGetCurrent(int **handle) { *handle = has_context[current] ? has_context + current : 0; return OK; }
int cuCtxSetCurrent(int *handle) { if (handle) current = handle - has_context; return OK; }
int cuMemGetAllocationGranularity(size_t *grain) { *grain = PIECE; return OK; }
int cuMemAddressReserve(void **at, size_t bytes) { return allocate(at, UP(bytes, PIECE), 0); }
int cuMemAddressFree(void *at) { return cudaFree(at); }
int cuMemCreate(size_t *handle, size_t bytes, const int *properties) {
    int device = properties[3]; /* CUmemAllocationProp.location.id */
    *handle = bytes + device;
    return charge(gpu_of[device], bytes);
}
int cuMemRelease(size_t handle) { return charge(gpu_of[handle % PIECE], -(long)(handle - handle % PIECE)); }

static int no_entry(void) { return standin_missing("a driver entry point"); }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, size_t flags, int *found) {
    *function = dlsym(RTLD_DEFAULT, name) ?: no_entry;
    if (found) *found = 0;
    return OK;
}

/* ---- Kernels, streams and events. Calls that need only succeed are listed in build.sh. */

void **__cudaRegisterFatBinary(void) { static void *handle; return &handle; }
int __cudaGetKernel(void **kernel, void *function) { *kernel = function; return OK; }
int __cudaPopCallConfiguration(void *grid, void *block, size_t *shared, void **stream) { *shared = 0, *stream = 0; return OK; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 80, .binaryVersion = 80};
    return OK;
}
#define GIVES(name, type, value) int name(type *out) { *out = value; return OK; }
#define GIVES_SECOND(name, value) int name(void *unused, int *out) { *out = value; return OK; }
#define MAKES(name) int name(void **out) { *out = token(); return context(current); }
#define WAITS(name) int name(void) { standin_waits++; return OK; }
WAITS(cudaDeviceSynchronize) WAITS(cudaStreamSynchronize) WAITS(cudaEventSynchronize)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cudaEventElapsedTime, float, 0)
GIVES_SECOND(cudaStreamIsCapturing, 0)
GIVES_SECOND(cudaStreamGetCaptureInfo, 0)
GIVES_SECOND(cudaStreamGetPriority, 0)
MAKES(cudaStreamCreate) MAKES(cudaStreamCreateWithFlags) MAKES(cudaStreamCreateWithPriority)
MAKES(cudaEventCreate) MAKES(cudaEventCreateWithFlags)
MAKES(cuModuleLoadData) MAKES(cuModuleGetFunction)
int cudaLaunchHostFunc(void *stream, void (*call)(void *), void *data) { call(data); return OK; }
int cudaStreamAddCallback(void *stream, void (*call)(void *, int, void *), void *data) { call(stream, OK, data); return OK; }

/* ---- cuBLAS computes nothing. */

MAKES(cublasCreate_v2) MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatmulPreferenceCreate)
MAKES(cublasLtMatrixLayoutCreate)
GIVES_SECOND(cublasGetMathMode, 0)
GIVES_SECOND(cublasGetPointerMode_v2, 0)
size_t cublasLtGetVersion(void) { return 130100; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
    memset(results, 0, 96); /* one cublasLtMatmulHeuristicResult_t */
    *count = 1;
    return OK;
}

/* ---- NCCL talks to nobody: each rank is told that the others sent what it did. */

typedef struct { char bytes[128]; } NcclId;
static size_t nccl_bytes(size_t count, int type) { return count * "\1\1\4\4\10\10\2\4\10\2\1\1"[type]; }

int ncclGetUniqueId(NcclId *id) { memset(id, 1, sizeof *id); return OK; }
int ncclCommInitRank(size_t *comm, int ranks, NcclId id, int rank) {
    *comm = (size_t)token() + ranks * 256 + rank;
    return context(current);
}
int ncclCommInitRankConfig(size_t *comm, int ranks, NcclId id, int rank) { return ncclCommInitRank(comm, ranks, id, rank); }
int ncclCommCount(size_t comm, int *ranks) { *ranks = comm / 256 % 256; return OK; }
int ncclCommUserRank(size_t comm, int *rank) { *rank = comm % 256; return OK; }
GIVES_SECOND(ncclCommGetAsyncError, 0)
int ncclAllReduce(char *from, char *to, size_t count, int type) { return from == to ? OK : cudaMemcpy(to, from, nccl_bytes(count, type)); }
int ncclBroadcast(char *from, char *to, size_t count, int type) { return ncclAllReduce(from, to, count, type); }
int ncclAllGather(char *from, char *to, size_t count, int type, size_t comm) {
    for (size_t rank = 0; rank < comm / 256 % 256; rank++) TRY(ncclAllReduce(from, to + rank * nccl_bytes(count, type), count, type));
    return OK;
}

/* ---- NVML. STANDIN_NVML=blind shows other pids, as in a container; =absent refuses to start. */

enum { NVML_INVALID = 2, NVML_NOT_FOUND = 6, NVML_TOO_SMALL = 7, NVML_NO_DRIVER = 9 };

int nvmlInit(void) { open_ledger(); return strcmp(setting("STANDIN_NVML", ""), "absent") ? OK : NVML_NO_DRIVER; }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(void) { return nvmlInit(); }
const char *nvmlErrorString(void) { return "stand-in error"; }
GIVES(nvmlDeviceGetCount_v2, unsigned, GPUS)
GIVES(nvmlSystemGetCudaDriverVersion_v2, int, 13000)
int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, size_t *handle) { *handle = gpu + 1; return gpu < GPUS ? OK : NVML_INVALID; }
int nvmlDeviceGetUUID(size_t handle, char *text) { uuid_of(handle - 1, text); return OK; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, size_t *handle) { *handle = strtol(strchr(id, ':') + 1, 0, 16); return OK; }
int nvmlDeviceGetHandleByUUID(const char *wanted, size_t *handle) {
    char text[48];
    for (*handle = 1; *handle <= GPUS; ++*handle)
        if (uuid_of(*handle - 1, text), !strcmp(text, wanted)) return OK;
    return NVML_NOT_FOUND;
}

static int list_processes(size_t handle, unsigned *count, size_t *rows, int width) {
    unsigned room = *count, shift = strcmp(setting("STANDIN_NVML", ""), "blind") ? 0 : 5000000;
    *count = 0;
    for (int seat = 0; seat < SEATS; seat++) {
        size_t used = held_by(seat, handle - 1);
        if (used && (*count)++ < room) {
            memcpy(rows, (size_t[]){seats[seat].pid + shift, used, -1}, width * sizeof *rows);
            rows += width;
        }
    }
    return *count > room ? NVML_TOO_SMALL : OK;
}
int nvmlDeviceGetComputeRunningProcesses(size_t h, unsigned *n, size_t *rows) { return list_processes(h, n, rows, 2); }
int nvmlDeviceGetComputeRunningProcesses_v2(size_t h, unsigned *n, size_t *rows) { return list_processes(h, n, rows, 3); }
int nvmlDeviceGetComputeRunningProcesses_v3(size_t h, unsigned *n, size_t *rows) { return list_processes(h, n, rows, 3); }
