/* Reads which GPUs to simulate from the session's folder, and writes events there. */
#include "simulator.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/mman.h>

PER_THREAD int last_error;
pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
char last_missing[160] = "operation not supported";

void unlock(int *unused) { pthread_mutex_unlock(&mutex); }

static void fail(const char *what) {
    dprintf(2, "pytest-memleak: the simulated GPU cannot %s: %m\n", what);
    abort();
}

const char *session_folder(void) {
    static char folder[PATH_MAX / 2];
    LOCKED;
    if (!*folder) snprintf(folder, sizeof folder, "%s", getenv("PYTEST_MEMLEAK_SIMULATION") ?: "");
    return folder;
}

/* A job may change its environment later. */
__attribute__((constructor)) static void remember_the_folder(void) { session_folder(); }

/* Without its folder, as in a process that has outlived the run, there is no GPU. */
const struct model *model(void) {
    static struct model found;
    LOCKED;
    if (found.count) return &found;
    char path[PATH_MAX], text[256] = "";
    snprintf(path, sizeof path, "%s/model", session_folder());
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return &found;
    if (read(file, text, sizeof text - 1) > 0)
        sscanf(text, "%d %d %d %d %zu %zu %zu %63[^\n]", &found.count, &found.major, &found.minor,
               &found.multiprocessors, &found.capacity, &found.context, &found.margin, found.name);
    close(file);
    return &found;
}

/* The project's tests ask for the faults of real machines. docs/contributing.md lists them. */
bool has_quirk(const char *name) { return strstr(getenv("PYTEST_MEMLEAK_QUIRKS") ?: "", name); }

/* Appends a line of JSON, as events.py reads it. */
void report(const char *format, ...) {
    char path[PATH_MAX], line[512];
    va_list values;
    va_start(values, format);
    int length = vsnprintf(line, sizeof line, format, values);
    va_end(values);
    snprintf(path, sizeof path, "%s/events", session_folder());
    int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0) return;
    if (write(file, line, length) < 0) fail("write its events");
    close(file);
}

int missing(const char *call) {
    LOCKED;
    char message[sizeof last_missing];
    snprintf(message, sizeof message, "the simulated GPU does not provide %s", call);
    if (strcmp(message, last_missing)) {
        strcpy(last_missing, message);
        report("{\"type\": \"Missing\", \"call\": \"%s\"}\n", call);
    }
    if (!strncmp(call, "cuda", 4)) last_error = UNSUPPORTED; /* Only the runtime remembers errors. */
    return UNSUPPORTED;
}

/* Only the pages that are written to become resident. */
void *reserve_zeros(size_t bytes) {
    void *at = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (at == MAP_FAILED) fail("map its tables");
    return at;
}

void *new_handle(void) {
    static size_t count;
    return (void *)__sync_add_and_fetch(&count, 1 << 16);
}

bool is_in_library(const void *code, const char *name) {
    Dl_info library;
    return dladdr(code, &library) && strstr(library.dli_fname, name);
}

/* torch and others load these libraries by their full paths, which would reach a real GPU.
 * The tail call keeps the search path of the caller. */
static bool is_replaced(const char *path) {
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    return !fnmatch("libcudart.so*", name, 0) || !fnmatch("libcuda.so*", name, 0) ||
           !fnmatch("libnvidia-ml.so*", name, 0);
}

void *dlopen(const char *path, int flags) {
    void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    return real(path && is_replaced(path) ? LIBRARY_NAME : path, flags);
}
