"""The capture inside a job. Every Python of the job loads this file, so it imports little.

`step` and `phase` are what `rankwatch.step` and `rankwatch.phase` call, from any release.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from typing import Any

# The function of `patches` that is given each module, before any other can import names from it.
_PATCHES = {
    "torch.distributed.distributed_c10d": "process_groups",
    "torch.serialization": "serialization",
    "torch.distributed.checkpoint.state_dict_saver": "distributed_checkpoints",
    "torch.distributed.checkpoint.state_dict_loader": "distributed_checkpoints",
    "torch.utils.data.dataloader": "data_loaders",
    "torch.utils.data._utils.worker": "loader_workers",
    "torch.distributed._symmetric_memory": "symmetric_memory",
    "torch._dynamo": "compiler",
}


def activate() -> None:
    # The job may change its directory before it opens a trace.
    os.environ["RANKWATCH_TRACE_DIR"] = os.path.abspath(os.environ["RANKWATCH_TRACE_DIR"])
    sys.meta_path.insert(0, _Finder())


def step() -> AbstractContextManager[None]:
    from . import session

    return session.step()


def phase(name: str) -> AbstractContextManager[None]:
    from . import session

    return session.phase(name)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (name not in _PATCHES and name != "rankwatch") or name in self._asking:
            return None
        from importlib.util import find_spec, spec_from_file_location

        self._asking.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._asking.discard(name)
        if name == "rankwatch":
            # A folder of that name without code, such as a volume, is no installation.
            if spec is not None and spec.origin is not None:
                return spec
            return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), "api.py"))
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec.loader)
            spec.loader = loader
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            import_module(".patches", __name__).apply(_PATCHES[module.__name__], module)
        except Exception as error:
            sys.stderr.write(f"rankwatch: cannot trace {module.__name__}: {error!r}\n")
