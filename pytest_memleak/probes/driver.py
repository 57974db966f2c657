"""Reads a process's GPU memory as the NVIDIA driver sees it, through NVML."""

from typing import Any

from ..support.debug import suppressed
from ..support.unpatched import os

# The driver hands out 2 MiB at a time, so it must show it if torch reserves this much more.
_MUST_SHOW_BYTES = 8 * 2**20


class Unavailable(Exception):
    """NVML cannot tell. The message says why."""


class Driver:
    """A connection to NVML.

    NVML may be absent, older than its binding, or unable to tell processes apart in a container.
    Each method raises `Unavailable` then.
    """

    def __init__(self) -> None:
        import pynvml

        self._nvml = pynvml
        # The mismatch error is not an NVMLError.
        self._errors = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
        self._handles: dict[str, Any] = {}
        self.own_ids: dict[str, int] = {}  # of this process, on each device
        self._first: dict[str, tuple[int, int]] = {}  # its bytes and the reserved ones, at first
        try:
            pynvml.nvmlInit()
        except self._errors as error:
            raise Unavailable(f"NVML did not start ({error})") from None

    def close(self) -> None:
        with suppressed(*self._errors):
            self._nvml.nvmlShutdown()

    def uuid_of(self, number: int) -> str:
        try:
            uuid = self._nvml.nvmlDeviceGetUUID(self._nvml.nvmlDeviceGetHandleByIndex(number))
        except self._errors as error:
            raise Unavailable(f"NVML does not know the device ({error})") from None
        return str(uuid).removeprefix("GPU-")

    def uuids(self) -> list[str]:
        try:
            return [self.uuid_of(number) for number in range(self._nvml.nvmlDeviceGetCount())]
        except self._errors as error:
            raise Unavailable(f"NVML cannot count the devices ({error})") from None

    def room(self, uuid: str) -> tuple[int, int]:
        """Returns a device's free bytes, and all that it has."""
        try:
            memory = self._nvml.nvmlDeviceGetMemoryInfo(self._handle(uuid))
        except self._errors as error:
            raise Unavailable(f"NVML cannot read the device's memory ({error})") from None
        return int(memory.free), int(memory.total)

    def own_bytes(self, uuid: str, reserved: int = 0) -> int:
        """Returns this process's bytes, of which torch's allocator says that it has `reserved`.

        In a container NVML shows other ids, so a lone process is taken to be this one. It may
        instead be a server of MPS or a neighbour, which shows when it does not follow `reserved`.
        """
        held = self.bytes_by_process(uuid)
        if uuid not in self.own_ids:
            self.own_ids[uuid] = next(iter(held)) if len(held) == 1 else os.getpid()
        own = held.get(self.own_ids[uuid], 0)
        first_own, first_reserved = self._first.setdefault(uuid, (own, reserved))
        stands_still = own == first_own and reserved - first_reserved > _MUST_SHOW_BYTES
        is_a_guess = self.own_ids[uuid] != os.getpid()
        if not own or (is_a_guess and (own < reserved or stands_still)):
            raise Unavailable("NVML does not say which memory is this process's, as in containers")
        return own

    def bytes_by_process(self, uuid: str) -> dict[int, int]:
        try:
            handle = self._handle(uuid)
            try:
                processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            except (self._nvml.NVMLLibraryMismatchError, self._nvml.NVMLError_FunctionNotFound):
                older = getattr(self._nvml, "nvmlDeviceGetComputeRunningProcesses_v2", None)
                if older is None:
                    raise
                processes = older(handle)
        except self._errors as error:
            raise Unavailable(f"NVML cannot list processes ({error})") from None
        with suppressed(*self._errors):  # the clients of MPS are listed apart
            processes = [*processes, *self._nvml.nvmlDeviceGetMPSComputeRunningProcesses(handle)]
        return {process.pid: process.usedGpuMemory or 0 for process in processes}

    def _handle(self, uuid: str) -> Any:
        # By UUID, because NVML numbers devices its own way and ignores CUDA_VISIBLE_DEVICES.
        if uuid not in self._handles:
            try:
                self._handles[uuid] = self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            except self._nvml.NVMLError_NotFound:
                self._handles[uuid] = self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return self._handles[uuid]
