import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from scripts import fetch

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "core": "rankwatch",
    "producers": "rankwatch/producers",
    "streams": "rankwatch/streams",
    "sinks": "rankwatch/sinks",
    "cli": "rankwatch/cli",
}


def test_the_pins_cover_the_project_and_hold_no_url(tmp_path):
    pins = (ROOT / "constraints.txt").read_text()
    for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")

    subprocess.run([tmp_path / "scripts" / "pin"], check=True)

    assert (tmp_path / "constraints.txt").read_text() == pins, "run scripts/pin"
    assert all(re.fullmatch(r"#.*|[\w-]+==[\w.]+( ; .+)?", line) for line in pins.splitlines())


def test_wheel_holds_every_source_and_data_file(tmp_path):
    # Built from a copy, since leftovers in the checkout's build/ would end up in the wheel.
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    expected = set()
    for folder, package in PACKAGES.items():
        copy = tmp_path / folder
        shutil.copytree(ROOT / folder, copy, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        files = (path for path in copy.rglob("*") if path.is_file())
        expected |= {f"{package}/{path.relative_to(copy)}" for path in files}

    uv = os.environ.get("UV") or fetch.program("uv")
    # With no flag, uv builds the wheel from the source archive, which checks that too.
    subprocess.run([uv, "build", "--quiet", "--python", sys.executable], cwd=tmp_path, check=True)

    (path,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
