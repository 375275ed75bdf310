"""Loads rankwatch's capture where RANKWATCH_TRACE_DIR is set, then the sitecustomize it hides."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location

_NAME = "rankwatch_capture"
_RELEASE = "runtime"
_HERE = os.path.dirname(os.path.realpath(__file__))


def _load(spec: "ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _load_capture() -> None:
    try:
        _load(spec_from_file_location(_NAME, os.path.join(_HERE, _RELEASE, "__init__.py")))
        sys.modules[_NAME].activate()
    except Exception as error:
        sys.modules.pop(_NAME, None)
        sys.stderr.write(f"rankwatch: tracing is off: cannot load the capture: {error!r}\n")


def _load_hidden() -> None:
    entries = list(dict.fromkeys(os.path.realpath(entry) for entry in sys.path))
    if _HERE in entries:
        _load(PathFinder.find_spec("sitecustomize", entries[entries.index(_HERE) + 1 :]))


if __name__ == "sitecustomize":
    if os.environ.get("RANKWATCH_TRACE_DIR") and _NAME not in sys.modules:
        _load_capture()
    _load_hidden()
