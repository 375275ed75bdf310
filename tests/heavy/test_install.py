"""The plain install, as a user puts it into a training environment. It takes no pins."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from scripts import fetch

ROOT = Path(__file__).parents[2]
PYTHONS = ["3.10", "3.13"]
SOURCES = ["pyproject.toml", "README.md", "LICENSE", "core", "producers", "streams", "sinks", "cli"]


def uv(*arguments, cwd, given=None):
    command = [os.environ.get("UV") or fetch.program("uv"), *arguments]
    done = subprocess.run(command, cwd=cwd, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def resolve(requirements, *options, cwd):
    pins = uv("pip", "compile", "-", *options, cwd=cwd, given="\n".join(requirements))
    return dict(re.findall(r"^(\S+)==(\S+)", pins, re.M))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, folder / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    uv("build", "--wheel", cwd=repository)
    (path,) = (repository / "dist").glob("*.whl")
    return path


@pytest.mark.parametrize("python", PYTHONS)
def test_it_holds_back_nothing_that_transformers_and_datasets_bring(python, wheel, tmp_path):
    frameworks, options = ["transformers", "datasets"], ["--python-version", python]
    alone = resolve(frameworks, *options, cwd=tmp_path)
    together = resolve([str(wheel), *frameworks], *options, cwd=tmp_path)

    assert set(frameworks) <= alone.keys()
    assert {name: together.get(name) for name in alone} == alone
    assert "msgspec" in together
    assert "faust-streaming" not in together


@pytest.mark.parametrize("python", PYTHONS)
def test_the_newest_of_every_dependency_has_a_wheel_for_arm(python, wheel, tmp_path):
    options = ["--python-version", python, "--python-platform", "aarch64-manylinux_2_28"]
    wheels = resolve([str(wheel)], *options, "--only-binary", ":all:", cwd=tmp_path)

    assert "msgspec" in wheels
    assert wheels == resolve([str(wheel)], *options, cwd=tmp_path)


@pytest.mark.parametrize("python", PYTHONS)
def test_demo_passes_from_a_wheel_and_from_git(python, wheel, repository, spawn, tmp_path):
    programs = []
    for name, source in {"wheel": wheel, "git": f"git+{repository.as_uri()}"}.items():
        venv = tmp_path / name
        uv("venv", "--python", fetch.python(python), venv, cwd=tmp_path)
        uv("pip", "install", "--python", venv, source, cwd=tmp_path)
        uv("pip", "check", "--python", venv, cwd=tmp_path)
        assert not list(venv.glob("lib/*/site-packages/faust"))
        programs.append({"program": [venv / "bin" / "rankwatch"], "cwd": tmp_path})

    for demo in [spawn("demo", **program) for program in programs]:
        assert demo.wait(120) == 0
        assert "Both verdicts were right" in demo.out

    plain = programs[0]
    worker = spawn("worker", **plain)
    assert worker.wait(60) == 2
    assert re.search(r"pip install .*'rankwatch\[worker\]'$", worker.err.strip())
    assert spawn("doctor", **plain).wait(60) == 0
    every_help = (
        "from rankwatch.cli.main import COMMANDS, cli\n"
        "for name in COMMANDS: cli([name, '--help'], standalone_mode=False)"
    )
    helps = spawn("-c", every_help, program=[tmp_path / "wheel/bin/python"], cwd=tmp_path)
    assert helps.wait(60) == 0
