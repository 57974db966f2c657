/* What the parts of the simulated GPU share.
 *
 * The library takes the place of the CUDA runtime, the driver, cuBLAS, cuDNN, cuFFT, NCCL and NVML.
 * It accounts for memory. Kernels do nothing, and every call is over when it returns.
 *
 * Nothing here calls malloc, so the simulator is not in the host memory that is measured. A call
 * declares only the leading arguments that it uses, which the calling conventions of x86-64 and
 * AArch64 allow. build.py adds an error for each call that is not defined here.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <driver_types.h>

#define MIB (1ul << 20)
#define PIECE (2 * MIB)   /* The driver hands out this much at a time. */
#define SPACE (1ul << 43) /* the addresses of all devices of one process */
#define MOST_GPUS 16      /* as in torch */

#define ROUND_UP(n, unit) (((n) + (unit) - 1) / (unit) * (unit))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
/* Unlike the usual kind, this kind of thread-local variable is made without malloc. */
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))
/* Returns a call's error, if it has one, and keeps that for cudaGetLastError. */
#define TRY(call) do { int code_ = (call); if (code_) return last_error = code_; } while (0)
/* Holds the library's one lock until the end of the block. */
#define LOCKED int locked_ __attribute__((cleanup(unlock))) = pthread_mutex_lock(&mutex)

/* These define a call that only succeeds, gives a constant, or makes a handle. */
#define SUCCEEDS(name) int name(void) { return OK; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return OK; }
#define GIVES_SECOND(name, type, value) int name(void *unused, type *out) { *out = value; return OK; }
#define MAKES(name) int name(void **out) { *out = new_handle(); return open_context(current_device); }

/* The runtime and the driver use the same numbers for these. */
enum { OK, INVALID = 1, FULL = 2, FORKED = 3, OLD_DRIVER = 35, NO_DEVICE = 100, BAD_DEVICE = 101,
       UNSUPPORTED = 801 };

/* How far the bytes of a range can be trusted: there are none, they are made up, or computed. FILLED
 * bytes are known too, but are one constant, as in a buffer that awaits a kernel's results. */
enum state { BLANK, GUESSED, KNOWN, FILLED };

/* Other libraries are built on these calls of the runtime. */
int cudaGetDeviceCount(int *count);
int cudaDeviceGetAttribute(int *value, int attribute, int device);
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *at);
int cudaFree(void *at);
const char *cudaGetErrorString(int code);

/* values.c. Python calls these too. */
int simulator_state(const char *at, size_t bytes);
void simulator_read(const char *at, size_t bytes, char *out);
void simulator_write(char *at, size_t bytes, const char *in, int state, const bool *chosen, size_t item);
void simulator_forget(char *at, size_t bytes);

#pragma GCC visibility push(hidden)

/* session.c */
struct model { int count, major, minor, multiprocessors; size_t capacity, context, margin; char name[64]; };
extern PER_THREAD int last_error;
extern pthread_mutex_t mutex;
extern char last_missing[];
void unlock(int *unused);
const char *session_folder(void);
const struct model *model(void);
bool has_quirk(const char *name);
void report(const char *format, ...) __attribute__((format(printf, 1, 2)));
int missing(const char *call);
void *reserve_zeros(size_t bytes);
void *new_handle(void);
bool is_in_library(const void *code, const char *name);

/* ledger.c. `gpu` is a card's own number, and `device` is its number in this process. */
#define SEATS 512
void take_a_seat(void);
size_t used_by(int seat, int gpu, long *pid);
void add_unused(int gpu, long bytes);
size_t free_on(int gpu);
int charge(int gpu, long bytes);
bool is_first_in_the_margin(int gpu, size_t bytes);
void add_to_the_margin(size_t bytes);
void note_a_workspace(const char *library, size_t doubt);

/* devices.c */
extern PER_THREAD int current_device;
extern int gpu_of[MOST_GPUS], has_context[MOST_GPUS];
int start(void);
int check_device(int device);
int open_context(int device);
void write_uuid(int gpu, char *text);

/* memory.c */
extern char *first_address;
void reserve_addresses(void);
bool is_on_a_device(const void *at);
int allocate(void **at, size_t bytes, bool is_charged);

/* values.c */
void open_the_store(void);
void distrust_filled_values(void);

/* kernels.c */
extern size_t capture_id;

#pragma GCC visibility pop
