#!/bin/bash
# Usage: build.sh PYTHON FOLDER. Builds the stand-in for that Python's torch, and writes FOLDER/run.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
site=$("$1" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")/..
mkdir -p "$2/crt" && cd "$2"

# Calls that only have to succeed, besides all of cuBLAS.
SUCCEED="__cudaInitModule __cudaLaunchKernel __cudaPushCallConfiguration __cudaRegisterFatBinaryEnd
__cudaRegisterFunction __cudaRegisterVar __cudaUnregisterFatBinary cudaLaunchKernel cudaLaunchKernelExC
cudaLaunchCooperativeKernel cudaFuncSetAttribute
cudaStreamQuery cudaStreamWaitEvent cudaStreamDestroy cudaEventRecord cudaEventRecordWithFlags
cudaEventQuery cudaEventDestroy cudaThreadExchangeStreamCaptureMode
cudaMemPoolSetAccess cudaDeviceSetGraphMemAttribute cuMemMap cuMemUnmap cuMemSetAccess cuLaunchKernel
cuLogsRegisterCallback cuLogsUnregisterCallback ncclGroupStart ncclGroupEnd ncclBcast ncclCommAbort
ncclCommFinalize ncclCommDestroy nvmlShutdown nvmlDeviceGetGpuFabricInfoV"
# Calls that say that they are missing, besides the rest of the runtime.
REFUSE="nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2"

names() { nm -D "$@" | awk '{sub(/@.*/, "", $NF); print $NF}' | sort -u; }
{
    echo 'int standin_missing(const char *);'
    { printf '%s\n' $SUCCEED; names -u "$site"/torch/lib/libtorch_cuda.so | grep ^cublas; } | sort -u >succeed
    sed 's/.*/__attribute__((weak)) int &(void) { return 0; }/' succeed
    { printf '%s\n' $REFUSE; names --defined-only "$site"/nvidia/cu13/lib/libcudart.so.13 | grep -E '^_*cuda'; } |
        grep -vxFf succeed | sed 's/.*/__attribute__((weak)) int &(void) { return standin_missing("&"); }/'
} >rest.c
# The runtime's wheel has the headers, but for this one.
printf '#define %s\n' __device_builtin__ __host__ __device__ '__align__(n) __attribute__((aligned(n)))' \
    '__builtin_align__(n) __align__(n)' >crt/host_defines.h
echo 'libcudart.so.13 { global: cuda*; __cuda*; };' >versions

gcc -O2 -g -Wall -shared -fPIC -I. -isystem "$site/nvidia/cu13/include" "$here/standin.c" rest.c \
    -Wl,-soname,libcudart.so.13,--version-script=versions,-Bsymbolic -o libcudart.so.13
ln -sf libcudart.so.13 libcuda.so.1
ln -sf libcudart.so.13 libnvidia-ml.so.1

cat >run <<'END'
#!/bin/bash
# Runs a command, and all that it starts, over the stand-in.
here=$(cd "$(dirname "$0")" && pwd)
export STANDIN_LEDGER=${STANDIN_LEDGER:-$here/ledger}
export LD_LIBRARY_PATH=$here${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export LD_PRELOAD=$here/libcudart.so.13${LD_PRELOAD:+:$LD_PRELOAD}
exec "$@"
END
chmod +x run
