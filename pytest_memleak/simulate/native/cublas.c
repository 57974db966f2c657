/* cuBLAS and cuFFT. torch itself allocates cuBLAS's workspace, so that figure is exact. build.py
 * makes every other call of cuBLAS succeed. */
#include "simulator.h"

#define HEURISTIC_RESULT_BYTES 96 /* of a cublasLtMatmulHeuristicResult_t */
#define COMPLEX_BYTES 8

MAKES(cublasCreate_v2) MAKES(cublasLtCreate) MAKES(cublasLtMatmulDescCreate)
MAKES(cublasLtMatmulPreferenceCreate) MAKES(cublasLtMatrixLayoutCreate)
GIVES_SECOND(cublasGetMathMode, int, 0)
GIVES_SECOND(cublasGetPointerMode_v2, int, 0)
GIVES_SECOND(cublasGetStream_v2, void *, 0)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
    memset(results, 0, HEURISTIC_RESULT_BYTES);
    *count = 1;
    return OK;
}

/* cuFFT documents a workspace of one copy of the data at best, and of eight at worst. */
int cufftXtMakePlanMany(int plan, int dimensions, const long long *sizes, void *in_sizes, long long in_stride,
                        long long in_distance, int in_type, void *out_sizes, long long out_stride,
                        long long out_distance, int out_type, long long batch, size_t *workspace) {
    *workspace = batch * COMPLEX_BYTES;
    for (int i = 0; i < dimensions; i++) *workspace *= sizes[i];
    note_a_workspace("cuFFT", 7 * *workspace);
    return OK;
}

GIVES(cufftCreate, int, 1)
SUCCEEDS(cufftDestroy) SUCCEEDS(cufftSetAutoAllocation) SUCCEEDS(cufftSetStream)
SUCCEEDS(cufftSetWorkArea) SUCCEEDS(cufftXtExec)
