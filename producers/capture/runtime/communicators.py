"""Notices libraries that communicate on the GPU without c10d.

A rank that waits inside one of them looks like a rank whose GPU hangs.
"""

from __future__ import annotations

import sys

from .trace import Trace

# By module: the library, and a variable that is set once it communicates, if loading proves little.
_MODULES = {
    "deep_ep": ("DeepEP", None),
    "pplx_kernels": ("pplx-kernels", None),
    "nvshmem": ("NVSHMEM", None),
    "torchft": ("torchft", None),
    "cupy_backends.cuda.libs.nccl": ("CuPy's NCCL", None),
    "vllm.distributed.device_communicators.cuda_communicator": ("vLLM", None),
    "sglang.srt.distributed.device_communicators.pynccl": ("SGLang", None),
    "transformer_engine.pytorch.module.base": ("TransformerEngine", "_ub_communicators"),
}


class Communicators:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._found: set[str] = set()

    def look(self) -> bool:
        """Whether the rank has any."""
        for name, (library, variable) in _MODULES.items():
            module = sys.modules.get(name)
            if module is not None and (variable is None or getattr(module, variable, None)):
                self.add(library)
        return bool(self._found)

    def add(self, library: str) -> None:
        if library not in self._found:
            self._found.add(library)
            self._trace.lasting_note("communicators", ", ".join(sorted(self._found)))
