"""Fetches a CUDA wheel of torch, and builds the NVIDIA libraries that it loads from our model."""

import hashlib
import platform
import re
import subprocess
import sys
from pathlib import Path

from lab.gpu.job import Machine
from scripts import fetch

_HERE = Path(__file__).parent
_RUNTIME = "libcudart.so.13"
_NVIDIA_SYMBOL = re.compile(
    r"p?nccl|cu[A-Z]|cudnn|cusparseLt|cublas|cufft|cupti|nvrtc|nvTools|nvtx|nvml|(_Z\d+)?nvshmem"
)


def simulated(version: str) -> Machine:
    """The simulated GPU with this release of torch, which must be built for CUDA 13."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise fetch.FetchError("the simulated GPU needs Linux on x86_64")
    python = fetch.python("3.13")
    wheel = _packages(f"torch-cuda-{version}", python, f"torch=={version}")
    pins = (_HERE / "requirements.txt").read_text()
    others = _packages(f"torch-cuda-needs-{_digest(pins)}", python, *pins.split())
    sources = [*sorted(_HERE.glob("*.cc")), _HERE / "device.h", _HERE / "nvml.c", Path(__file__)]
    name = f"gpu-{version}-{_digest(''.join(path.read_text() for path in sources))}"
    libraries = fetch.cached(name, lambda out: _build(wheel, others / "nvidia/cu13/include", out))
    return Machine(python, [wheel, others], libraries)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _packages(name: str, python: str, *pins: str) -> Path:
    pip = [python, "-m", "pip", "install", "--no-deps", "--no-compile", "--no-cache-dir"]
    options = ["--only-binary", ":all:", "--target"]
    return fetch.cached(name, lambda folder: fetch.run(name, [*pip, *options, folder, *pins]))


def _build(wheel: Path, headers: Path, out: Path) -> None:
    out.mkdir()
    compiler = fetch.program("g++", conda="gxx")
    flags = ["-std=c++17", "-O1", "-w", "-fPIC", f"-I{headers}", f"-DNCCL_VERSION={_nccl(wheel)}"]
    model = out / "model.o"
    fetch.run(out.name, [compiler, *flags, "-r", *_HERE.glob("*.cc"), "-o", model])
    modelled = _symbols("--defined-only", model)

    def link(name: str, functions: set[str], *extra: str | Path) -> None:
        """Each of the functions that the model lacks returns 0."""
        stubs, versions = out / "stubs.c", out / "stubs.map"
        stubs.write_text("".join(f"long {f}() {{ return 0; }}\n" for f in functions - modelled))
        version = "NVSHMEM" if "nvshmem" in name else name.replace("-", "_")
        versions.write_text(f"{version} {{ global: *; }};")
        linker = f"-Wl,-soname,{name},--version-script={versions}"
        command = [compiler, "-w", "-shared", "-fPIC", "-x", "c", stubs, "-x", "none", *extra]
        fetch.run(out.name, [*command, linker, "-o", out / name])

    needed = _needed(wheel)
    link(_RUNTIME, needed.pop(_RUNTIME) | {"cuInit"}, model, "-lpthread", "-ldl")
    for name, functions in needed.items():
        link(name, functions, "-Wl,--no-as-needed", out / _RUNTIME)
    link("libnvidia-ml.so.1", set(), "-x", "c", _HERE / "nvml.c")


def _needed(wheel: Path) -> dict[str, set[str]]:
    """The NVIDIA libraries that torch loads, each with the functions that it must have."""
    libraries, undefined = {"libcuda.so.1"}, set()
    for library in wheel.glob("torch/lib/*.so"):
        header = _output("readelf", "-d", library)
        libraries.update(re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl)[^\]]*)\]", header))
        undefined |= _symbols("-D", "--undefined-only", library)
    if _RUNTIME not in libraries:
        raise fetch.FetchError(f"{wheel.name} is not built for CUDA 13, the only one in the model")
    needed: dict[str, set[str]] = {name: set() for name in libraries}
    for symbol in undefined:
        function, _, version = symbol.partition("@")
        if version == "NVSHMEM":
            version = next(name for name in libraries if "nvshmem" in name)
        if version in libraries:
            needed[version].add(function)
        elif _NVIDIA_SYMBOL.match(function):
            needed[_RUNTIME].add(function)
    return needed


def _nccl(wheel: Path) -> str:
    """The NCCL that this wheel asks for, as the number that ncclGetVersion gives."""
    metadata = next(wheel.glob("torch-*.dist-info/METADATA")).read_text()
    major, minor, patch = re.findall(r"nvidia-nccl-cu\d+ ?==(\d+)\.(\d+)\.(\d+)", metadata)[0]
    return f"{major}{minor:0>2}{patch:0>2}"


def _symbols(*arguments: str | Path) -> set[str]:
    return {line.split()[-1] for line in _output("nm", *arguments).splitlines()}


def _output(tool: str, *arguments: str | Path) -> str:
    program = fetch.program(tool, conda="binutils", apt="binutils")
    return subprocess.check_output([program, *arguments], text=True)
