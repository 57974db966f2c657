/* NVML, which monitors and our own probes read. A device's handle is its number plus one. */
#include "simulator.h"

enum { BAD_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9 };
/* In a container, NVML shows the ids that processes have outside it. */
#define PID_SHIFT 5000000

int nvmlInit(void) { return has_quirk("no-nvml") || !model()->count ? NO_DRIVER : OK; }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlInitWithFlags(void) { return nvmlInit(); }
const char *nvmlErrorString(void) { return "the simulated GPU does not report this"; }
SUCCEEDS(nvmlShutdown) SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
GIVES(nvmlDeviceGetCount_v2, unsigned, model()->count)
GIVES(nvmlSystemGetCudaDriverVersion_v2, int, RUNTIME_VERSION)

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, size_t *handle) {
    *handle = gpu + 1;
    return gpu < (unsigned)model()->count ? OK : BAD_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, size_t *handle) {
    return sscanf(id, "%*x:%zx", handle) == 1 ? OK : BAD_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, size_t *handle) {
    char text[48];
    for (int gpu = 0; gpu < model()->count; gpu++) {
        write_uuid(gpu, text);
        if (!strcmp(text, wanted)) return nvmlDeviceGetHandleByIndex_v2(gpu, handle);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(size_t handle, char *text) { write_uuid(handle - 1, text); return OK; }
int nvmlDeviceGetName(size_t handle, char *text, unsigned size) { snprintf(text, size, "%s", model()->name); return OK; }

int nvmlDeviceGetCudaComputeCapability(size_t handle, int *major, int *minor) {
    *major = model()->major, *minor = model()->minor;
    return OK;
}

int nvmlDeviceGetMemoryInfo(size_t handle, struct { size_t total, free, used; } *out) {
    out->total = model()->capacity, out->free = free_on(handle - 1), out->used = out->total - out->free;
    return OK;
}

/* A row has a process's id and its bytes. Later versions add a word for the ids of MIG. */
static int list_processes(size_t handle, unsigned *count, size_t *rows, int words) {
    unsigned room = *count;
    *count = 0;
    for (int seat = 0; seat < SEATS; seat++) {
        long pid;
        size_t held = used_by(seat, handle - 1, &pid);
        if (!held || (*count)++ >= room) continue;
        memcpy(rows, (size_t[]){pid + PID_SHIFT * has_quirk("container"), held, -1}, words * sizeof *rows);
        rows += words;
    }
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetComputeRunningProcesses(size_t handle, unsigned *count, size_t *rows) { return list_processes(handle, count, rows, 2); }
int nvmlDeviceGetComputeRunningProcesses_v2(size_t handle, unsigned *count, size_t *rows) { return list_processes(handle, count, rows, 3); }
int nvmlDeviceGetComputeRunningProcesses_v3(size_t handle, unsigned *count, size_t *rows) { return list_processes(handle, count, rows, 3); }

/* A job may log these. They say nothing of memory, so they need not be right. */
GIVES_SECOND(nvmlDeviceGetUtilizationRates, uint64_t, 0)
GIVES_SECOND(nvmlDeviceGetPowerUsage, unsigned, 0)
int nvmlDeviceGetTemperature(size_t handle, int sensor, unsigned *degrees) { *degrees = 0; return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
