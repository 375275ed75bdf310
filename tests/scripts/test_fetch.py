import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import fetch


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_concurrent_callers_build_once():
    built = []

    def build(folder):
        built.append(folder)
        folder.mkdir()

    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: fetch.cached("tool", build), range(4)))
    assert built == list(folders)


def test_failed_build_is_started_afresh():
    def build_half(folder):
        (folder / "half").mkdir(parents=True)
        fetch.run("tool", [sys.executable, "-c", "raise SystemExit('no network')"])

    with pytest.raises(fetch.FetchError, match=r"tool\.log"):
        fetch.cached("tool", build_half)
    assert "no network" in (fetch.cache_dir() / "tool.log").read_text()
    assert not (fetch.cached("tool", lambda folder: folder.mkdir()) / "half").exists()


def test_without_any_installer_one_line_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("UV", raising=False)
    with pytest.raises(fetch.FetchError, match=r"\Amvn is missing: .*apt: maven.*\Z"):
        fetch.program("mvn", conda="maven", apt="maven")


def test_uv_alone_is_enough_to_fetch_from_conda_forge(monkeypatch):
    with monkeypatch.context() as patch:
        # PATH itself stays, since uv may be a shim that needs it.
        which = fetch.shutil.which
        patch.setattr(fetch.shutil, "which", lambda name: which(name) if name == "uv" else None)
        folder = fetch.cached("zstd", lambda prefix: fetch.conda_create("zstd", "zstd", prefix))
    assert "Zstandard" in subprocess.check_output([folder / "bin/zstd", "--version"], text=True)
