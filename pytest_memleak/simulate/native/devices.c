/* The devices that a process sees, their properties and contexts, and the texts of errors. */
#include "simulator.h"

PER_THREAD int current_device;
int gpu_of[MOST_GPUS], has_context[MOST_GPUS];
int simulator_contexts; /* The tests read this count. */
static int visible;
static pid_t started_in;

void write_uuid(int gpu, char *text) { sprintf(text, "GPU-5ca1ab1e-0000-4000-8000-%012x", gpu); }

/* Returns the GPU that an entry of CUDA_VISIBLE_DEVICES names by its number or UUID, or -1. */
static int named_gpu(const char *entry, size_t length) {
    char text[48];
    for (int gpu = 0; gpu < model()->count; gpu++) {
        if (sprintf(text, "%d", gpu) == (int)length && !strncmp(text, entry, length)) return gpu;
        write_uuid(gpu, text);
        if (strlen(text) == length && !strncmp(text, entry, length)) return gpu;
    }
    return -1;
}

static void find_visible_gpus(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    while (visible < model()->count) {
        if (entry) entry += strspn(entry, ", ");
        size_t length = entry ? strcspn(entry, ", ") : 0;
        int gpu = entry ? named_gpu(entry, length) : visible;
        if (gpu < 0) return;
        gpu_of[visible++] = gpu;
        if (entry) entry += length;
    }
}

int start(void) {
    LOCKED;
    if (!started_in) {
        if (has_quirk("old-driver")) return OLD_DRIVER;
        started_in = getpid();
        find_visible_gpus();
        if (visible) take_a_seat(), reserve_addresses(), open_the_store();
    }
    return started_in != getpid() ? FORKED : visible ? OK : NO_DEVICE;
}

int check_device(int device) { return start() ?: device < 0 || device >= visible ? BAD_DEVICE : OK; }

int open_context(int device) {
    LOCKED;
    TRY(check_device(device));
    if (has_context[device]) return OK;
    TRY(charge(gpu_of[device], model()->context));
    has_context[device] = true;
    simulator_contexts++;
    return OK;
}

int cudaGetDeviceCount(int *count) { *count = 0; TRY(start()); *count = visible; return OK; }
int cudaGetDevice(int *device) { TRY(start()); *device = current_device; return OK; }
int cudaSetDevice(int device) { TRY(open_context(device)); current_device = device; return OK; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return OK; }
GIVES(cudaDriverGetVersion, int, RUNTIME_VERSION)
GIVES(cudaRuntimeGetVersion, int, RUNTIME_VERSION)
GIVES(cudaDeviceCanAccessPeer, int, 0)

int cudaDeviceGetPCIBusId(char *id, int size, int device) {
    TRY(check_device(device));
    snprintf(id, size, "0000:%02X:00.0", gpu_of[device] + 1);
    return OK;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    TRY(check_device(device));
    const struct model *gpu = model();
    /* These follow from the compute capability. Kernels are chosen by them. */
    int capability = 10 * gpu->major + gpu->minor;
    bool is_for_data_centers = gpu->minor == 0;
    int threads = is_for_data_centers ? 2048 : capability == 75 ? 1024 : 1536;
    int shared_kib = capability == 70 ? 96 : capability == 75 ? 64 : capability == 80 ? 163
                     : is_for_data_centers ? 227 : 99;
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = gpu->capacity, .major = gpu->major, .minor = gpu->minor,
        .multiProcessorCount = gpu->multiprocessors, .pciBusID = gpu_of[device] + 1,
        .uuid = {{0x5c, 0xa1, 0xab, 0x1e, 0, 0, 0x40, 0, 0x80, [15] = gpu_of[device]}},
        .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = threads,
        .maxBlocksPerMultiProcessor = is_for_data_centers ? 32 : 16,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 48 * 1024,
        .sharedMemPerBlockOptin = shared_kib * 1024,
        .sharedMemPerMultiprocessor = (shared_kib + (gpu->major >= 8)) * 1024,
        .l2CacheSize = (is_for_data_centers && gpu->major >= 8 ? 40 : 6) * MIB, .memoryBusWidth = 384,
        .unifiedAddressing = 1, .canMapHostMemory = 1, .memoryPoolsSupported = 1, .cooperativeLaunch = 1,
    };
    strcpy(out->name, gpu->name);
    return OK;
}

static int attribute_of(const struct cudaDeviceProp *gpu, int attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return gpu->major;
    case cudaDevAttrComputeCapabilityMinor: return gpu->minor;
    case cudaDevAttrMultiProcessorCount: return gpu->multiProcessorCount;
    case cudaDevAttrWarpSize: return gpu->warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return gpu->maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return gpu->maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return gpu->regsPerBlock;
    case cudaDevAttrMaxGridDimX: return gpu->maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return gpu->maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return gpu->maxGridSize[2];
    case cudaDevAttrMaxSharedMemoryPerBlock: return gpu->sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu->sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return gpu->sharedMemPerMultiprocessor;
    case cudaDevAttrL2CacheSize: return gpu->l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return gpu->memoryBusWidth;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000; /* in kHz; estimates of speed divide by it */
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrUnifiedAddressing: return true;
    default: return 0;
    }
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    struct cudaDeviceProp gpu;
    TRY(cudaGetDeviceProperties(&gpu, device));
    *value = attribute_of(&gpu, attribute);
    return OK;
}

int cudaGetLastError(void) { int code = last_error; last_error = OK; return code; }
int cudaPeekAtLastError(void) { return last_error; }
const char *cudaGetErrorName(int code) { return code == FULL ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown"; }

const char *cudaGetErrorString(int code) {
    switch (code) {
    case OK: return "no error";
    case INVALID: return "invalid argument";
    case FULL: return "out of memory";
    case FORKED: return "initialization error";
    case OLD_DRIVER: return "CUDA driver version is insufficient for CUDA runtime version";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case BAD_DEVICE: return "invalid device ordinal";
    default: return last_missing;
    }
}
