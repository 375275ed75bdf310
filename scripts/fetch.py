"""Finds a program on PATH, or installs it into the user's cache."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

OLDEST_JAVA = 17
TORCH = "2.13.0"


class FetchError(Exception):
    """Something is missing and could not be installed. The message is one line."""


def cache_dir() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankwatch"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `build` fills once, however many processes ask."""
    folder = cache_dir() / name
    done = folder / ".complete"
    with _locked(name):
        if not done.exists():
            # Built in place, since environments hold their own absolute path.
            shutil.rmtree(folder, ignore_errors=True)
            print(f"Fetching {name} into {folder}", file=sys.stderr)
            build(folder)
            done.touch()
    return folder


def run(name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> None:
    """Runs an installer, keeping its output in the cache's `name`.log."""
    log = cache_dir() / f"{name}.log"
    with log.open("ab") as output:
        code = subprocess.call(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    if code:
        raise FetchError(f"fetching {name} failed with exit code {code}; see {log}")


def program(
    name: str,
    *,
    conda: str | None = None,
    apt: str | None = None,
    usable: Callable[[str], bool] = lambda path: True,
) -> str:
    """The path of `name`. `conda` and `apt` name its package where that differs."""

    def look(folder: Path | None = None) -> str | None:
        path = shutil.which(name, path=folder)
        return path if path and usable(path) else None

    if path := look():
        return path
    conda, apt = conda or name, apt or name
    try:
        folder = cached(name, lambda prefix: conda_create(name, conda, prefix))
        if path := look(folder / "bin"):
            return path
        raise FetchError(f"conda-forge's {conda} holds no usable {name}")
    except FetchError as conda_error:
        try:
            _apt_install(name, apt)
            if path := look():
                return path
            raise FetchError(f"apt's {apt} put no usable {name} on PATH")
        except FetchError as apt_error:
            raise FetchError(
                f"{name} is missing: install it (conda-forge: {conda}, apt: {apt}) and try again"
                f" ({conda_error}; {apt_error})"
            ) from None


def java() -> str:
    return program(
        "java",
        conda="openjdk=17",
        apt="default-jre-headless",
        usable=lambda path: (java_release(path) or 0) >= OLDEST_JAVA,
    )


def torch_python() -> str:
    """A Python of its own that has a CPU build of PyTorch, and no rankwatch."""
    packages = f"python=3.11 pytorch-cpu={TORCH} numpy"
    name = f"torch-{TORCH}"
    return str(cached(name, lambda prefix: conda_create(name, packages, prefix)) / "bin/python")


def python(version: str) -> str:
    """A bare Python of a version such as 3.10."""
    name = f"python-{version}"
    folder = cached(name, lambda prefix: conda_create(name, f"python={version}", prefix))
    return str(folder / "bin/python")


def java_release(path: str) -> int | None:
    found = re.search(r"java\.specification\.version = (\d+)", _java_properties(path))
    return int(found[1]) if found else None


def java_home(path: str) -> str:
    found = re.search(r"java\.home = (.+)", _java_properties(path))
    if not found:
        raise FetchError(f"{path} does not report its home; install Java {OLDEST_JAVA} or newer")
    return found[1]


def _java_properties(path: str) -> str:
    command = [path, "-XshowSettings:properties", "-version"]
    return subprocess.run(command, capture_output=True, text=True).stderr


@contextmanager
def _locked(name: str) -> Iterator[None]:
    with (cache_dir() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def conda_create(name: str, packages: str, prefix: Path) -> None:
    """Prefers the machine's own tool, which knows its mirrors and proxies."""
    if tool := shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda"):
        channel = ["--override-channels", "-c", "conda-forge"]
        run(name, [tool, "create", "-y", "-p", prefix, *channel, *packages.split()])
    elif uv := _uv():
        script = Path(__file__).with_name("conda_create.py")
        run(name, [uv, "run", "--script", script, prefix, cache_dir() / "conda", *packages.split()])
    else:
        raise FetchError("no uv, micromamba, mamba or conda on PATH")


def _uv() -> str | Path | None:
    """The one that the scripts use. bootstrap.sh puts it into the cache where PATH has none."""
    return os.environ.get("UV") or max(cache_dir().glob("uv-*/uv"), default=shutil.which("uv"))


def _apt_install(name: str, package: str) -> None:
    if not shutil.which("apt-get"):
        raise FetchError("no apt-get on PATH")
    # sudo -n fails at once where it would ask for a password.
    as_root = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if as_root and not shutil.which("sudo"):
        raise FetchError("apt-get needs root or sudo")
    apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
    print(f"Installing {package} with apt-get", file=sys.stderr)
    with _locked("apt"):
        run(name, [*apt, "update"])
        run(name, [*apt, "install", "-y", "--no-install-recommends", package])
