"""rank.py LIBNCCL FOLDER: one rank. It launches all-reduces until it has as many as it is told.

The file FOLDER/launchesRANK holds that number. Nothing completes, and nothing needs to: RAS counts
launches.
"""

import ctypes
import mmap
import os
import struct
import sys
import time
from pathlib import Path

FLOAT32, SUM = 7, 0
RETURN_0 = b"\x31\xc0\xc3"  # xor eax, eax; ret


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def jump_to(function):
    return b"\x48\xb8" + struct.pack("<Q", address_of(function)) + b"\xff\xe0"  # mov rax; jmp rax


def replace_cuda(nccl, device, symbols):
    """libnccl holds the CUDA runtime statically, so its functions are overwritten in memory."""
    offsets = {name: int(offset, 16) for offset, _, name in map(str.split, symbols.splitlines())}
    base = address_of(nccl.ncclGetVersion) - offsets.pop("ncclGetVersion")
    writable = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    for name, offset in offsets.items():
        code = jump_to(getattr(device, name)) if hasattr(device, name) else RETURN_0
        page = ctypes.c_void_p((base + offset) & -mmap.PAGESIZE)
        ctypes.CDLL(None).mprotect(page, 2 * mmap.PAGESIZE, writable)
        ctypes.memmove(base + offset, code, len(code))


def check(result):
    if result:
        raise RuntimeError(f"NCCL returned {result}")


def wait_for_orders(path, launched):
    while int(path.read_text()) <= launched:
        time.sleep(0.05)


def main(library, folder):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(library)
    replace_cuda(nccl, device, Path(library).with_name("symbols").read_text())
    unique_id = UniqueId()
    if rank == 0:
        check(nccl.ncclGetUniqueId(ctypes.byref(unique_id)))
        (folder / "id.part").write_bytes(bytes(unique_id))
        (folder / "id.part").rename(folder / "id")
    while not (folder / "id").exists():
        time.sleep(0.05)
    unique_id = UniqueId.from_buffer_copy((folder / "id").read_bytes())
    communicator, data = ctypes.c_void_p(), ctypes.c_void_p()
    check(nccl.ncclCommInitRank(ctypes.byref(communicator), world, unique_id, rank))
    device.cudaMalloc(ctypes.byref(data), ctypes.c_size_t(1024))
    launched = 0
    while True:
        wait_for_orders(folder / f"launches{rank}", launched)
        check(nccl.ncclAllReduce(data, data, ctypes.c_size_t(1), FLOAT32, SUM, communicator, None))
        launched += 1
        (folder / f"launched{rank}").write_text(str(launched))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
