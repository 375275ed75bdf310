"""The capture, which makes an unmodified PyTorch job write native traces.

`runtime` and `sitecustomize.py` run inside the job, where rankwatch is not installed. They need
only the standard library and torch, and Python 3.9.
"""

import hashlib
import shutil
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_PACKAGE = "rankwatch_capture"


def install(folder: Path) -> None:
    """Makes `folder` an entry for PYTHONPATH that loads the capture. Raises OSError.

    A Python that starts meanwhile sees one whole release or none: each has its own subfolder, and
    the sitecustomize.py that names it is replaced last.
    """
    sources = {path.name: path.read_bytes() for path in sorted(_HERE.glob("runtime/*.py"))}
    release = f"{_PACKAGE}_{hashlib.sha256(repr(sources).encode()).hexdigest()[:12]}"
    loader = (_HERE / "sitecustomize.py").read_bytes()
    loader = loader.replace(b'_RELEASE = "runtime"', f'_RELEASE = "{release}"'.encode())
    target = folder / "sitecustomize.py"
    if target.exists():
        present = target.read_bytes()
        if present == loader and (folder / release).is_dir():
            return
        if _PACKAGE.encode() not in present:
            raise FileExistsError(f"{target} is not rankwatch's")
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=folder))
    try:
        (staging / release).mkdir()
        # The job may run as another user than the sidecar that installs this.
        (staging / release).chmod(0o755)
        for name, source in sources.items():
            _write(staging / release / name, source)
        _write(staging / target.name, loader)
        try:
            (staging / release).rename(folder / release)
        except OSError:
            if not (folder / release).is_dir():
                raise
        (staging / target.name).replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    path.chmod(0o644)
