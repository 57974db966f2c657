/* The driver's calls: contexts, the modules that Triton loads, and expandable segments. */
#include "simulator.h"

#include <dlfcn.h>

int cuInit(void) { return start(); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *device, int index) { *device = index; return check_device(index); }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, device); }
int cuGetErrorString(int code, const char **text) { *text = cudaGetErrorString(code); return OK; }
GIVES(cuDriverGetVersion, int, RUNTIME_VERSION)
SUCCEEDS(cuLogsRegisterCallback) SUCCEEDS(cuLogsUnregisterCallback)

/* The compiler and the profiler ask for the driver's private calls, and go on without them. A
 * library that has its own copy of the runtime cannot. */
int cuGetExportTable(void) {
    void *caller = __builtin_return_address(0);
    if (is_in_library(caller, "libnvrtc") || is_in_library(caller, "libcupti")) return UNSUPPORTED;
    return missing("cuGetExportTable, which a library with its own copy of the CUDA runtime needs");
}

static int unnamed_call(void) { return missing("a call of the driver that cuda.h does not declare"); }

int cuGetProcAddress(const char *name, void **function) {
    *function = dlsym(RTLD_DEFAULT, name) ?: unnamed_call;
    return OK;
}

int cudaGetDriverEntryPoint(const char *name, void **function, size_t flags, int *status) {
    if (status) *status = OK;
    return cuGetProcAddress(name, function);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, size_t flags, int *status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}

/* ---- Contexts. A context's handle is the address of its device's flag. */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    TRY(check_device(device));
    *flags = 0, *is_active = has_context[device];
    return OK;
}

int cuDevicePrimaryCtxRetain(int **context, int device) { *context = has_context + device; return open_context(device); }
int cuCtxSetCurrent(int *context) { if (context) current_device = context - has_context; return OK; }
GIVES(cuCtxGetCurrent, int *, has_context[current_device] ? has_context + current_device : 0)
GIVES(cuCtxGetDevice, int, current_device)
GIVES(cuCtxGetLimit, size_t, 8 * MIB)
SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuStreamSynchronize)

/* ---- Kernels that were compiled while the job ran. */

enum { MOST_THREADS = 0, REGISTERS = 4 };                              /* of CUfunction_attribute */
enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, DEVICE_ORDINAL = 9 };      /* of CUpointer_attribute */

int cuLaunchKernel(void) { distrust_filled_values(); return OK; }
int cuLaunchKernelEx(void) { return cuLaunchKernel(); }
int cuLaunchCooperativeKernel(void) { return cuLaunchKernel(); }

int cuFuncGetAttribute(int *value, int attribute) {
    *value = attribute == MOST_THREADS ? 1024 : attribute == REGISTERS ? 32 : 0;
    return OK;
}

int cuPointerGetAttribute(void *value, int attribute, void *at) {
    struct cudaPointerAttributes found;
    cudaPointerGetAttributes(&found, at);
    if (found.type == cudaMemoryTypeUnregistered) return INVALID;
    if (attribute == DEVICE_POINTER) *(void **)value = at;
    else if (attribute == MEMORY_TYPE) *(int *)value = found.type;
    else if (attribute == DEVICE_ORDINAL) *(int *)value = found.device;
    else return missing("this attribute in cuPointerGetAttribute");
    return OK;
}

/* Unlike the call above, this one leaves the values of an unknown address as they are. */
int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, void *at) {
    for (unsigned i = 0; i < count; i++)
        if (cuPointerGetAttribute(values[i], attributes[i], at) == UNSUPPORTED) return UNSUPPORTED;
    return OK;
}

MAKES(cuModuleLoad) MAKES(cuModuleLoadData) MAKES(cuModuleLoadDataEx) MAKES(cuModuleGetFunction)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuTensorMapEncodeTiled) SUCCEEDS(cuTensorMapEncodeIm2col)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cuOccupancyMaxActiveClusters, int, 2)

/* ---- Expandable segments. A handle is the size of its memory plus the number of its device. */

struct allocation_properties { int type, handle_types, location_type, device; };

int cuMemAddressReserve(void **at, size_t bytes) { return allocate(at, ROUND_UP(bytes, PIECE), false); }
int cuMemAddressFree(void *at) { return cudaFree(at); }
int cuMemUnmap(char *at, size_t bytes) { simulator_forget(at, bytes); return OK; }
int cuMemRelease(size_t handle) { return charge(gpu_of[handle % PIECE], -(long)(handle - handle % PIECE)); }

int cuMemCreate(size_t *handle, size_t bytes, const struct allocation_properties *properties) {
    TRY(open_context(properties->device));
    *handle = bytes + properties->device;
    return charge(gpu_of[properties->device], bytes);
}

GIVES(cuMemGetAllocationGranularity, size_t, PIECE)
SUCCEEDS(cuMemMap) SUCCEEDS(cuMemSetAccess)
