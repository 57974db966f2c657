/* Kernels, streams, events and graphs of the runtime. Nothing runs, so nothing is ever pending. */
#include "simulator.h"

#include <link.h>

int simulator_waits; /* The tests read this count. */
size_t capture_id;   /* of the graph that is being captured, or 0 */

static struct range { size_t start, end; } torch_code;

static int find_torch(struct dl_phdr_info *library, size_t size, void *unused) {
    if (!strstr(library->dlpi_name, "/libtorch_cuda.so")) return false;
    torch_code.start = torch_code.end = library->dlpi_addr;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        torch_code.end = LARGER(torch_code.end, library->dlpi_addr + part->p_vaddr + part->p_memsz);
    return true;
}

/* operators.py knows what torch's own kernels write to. */
int cudaLaunchKernel(size_t kernel) {
    if (!torch_code.end) dl_iterate_phdr(find_torch, 0);
    if (kernel < torch_code.start || kernel >= torch_code.end) distrust_filled_values();
    return OK;
}

int __cudaLaunchKernel(size_t kernel) { return cudaLaunchKernel(kernel); }
int cudaLaunchCooperativeKernel(size_t kernel) { return cudaLaunchKernel(kernel); }
int cudaLaunchKernelExC(void *configuration, size_t kernel) { return cudaLaunchKernel(kernel); }
int cudaLaunchHostFunc(void *stream, void (*call)(void *), void *data) { call(data); return OK; }

int cudaStreamAddCallback(void *stream, void (*call)(void *, int, void *), void *data) {
    call(stream, OK, data);
    return OK;
}

void **__cudaRegisterFatBinary(void) { static void *handle; return &handle; }
int __cudaGetKernel(void **kernel, void *function) { *kernel = function; return OK; }

int __cudaPopCallConfiguration(void *grid, void *block, size_t *shared_bytes, void **stream) {
    *shared_bytes = 0, *stream = 0;
    return OK;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    int version = 10 * model()->major + model()->minor;
    *out = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return OK;
}

SUCCEEDS(__cudaInitModule) SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterFunction) SUCCEEDS(__cudaRegisterVar) SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaFuncSetCacheConfig) SUCCEEDS(cudaMemcpyToSymbol)
SUCCEEDS(cudaProfilerStart) SUCCEEDS(cudaProfilerStop)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

#define WAITS(name) int name(void) { simulator_waits++; return OK; }
WAITS(cudaDeviceSynchronize) WAITS(cudaStreamSynchronize) WAITS(cudaEventSynchronize)
MAKES(cudaStreamCreate) MAKES(cudaStreamCreateWithFlags) MAKES(cudaStreamCreateWithPriority)
MAKES(cudaEventCreate) MAKES(cudaEventCreateWithFlags)
SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventDestroy)
GIVES_SECOND(cudaStreamGetPriority, int, 0)
/* An autotuner repeats a kernel until some milliseconds are full, and divides by them. */
GIVES(cudaEventElapsedTime, float, 10)

/* ---- Graphs. While one is captured, every stream but the default one counts as a part of it. */

int cudaStreamBeginCapture(void) { capture_id = (size_t)new_handle(); return OK; }
int cudaStreamEndCapture(void *stream, size_t *graph) { *graph = capture_id, capture_id = 0; return OK; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = stream && capture_id; return OK; }
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = !nodes; return OK; }
int cudaGraphLaunch(void) { distrust_filled_values(); return OK; }

int cudaStreamGetCaptureInfo(void *stream, int *status, size_t *id, size_t *graph) {
    if (id) *id = capture_id;
    if (graph) *graph = capture_id;
    return cudaStreamIsCapturing(stream, status);
}

MAKES(cudaGraphInstantiate) MAKES(cudaGraphInstantiateWithFlags)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
