"""What the images are made of, checked without a container engine."""

import os
import re
import shutil
import sys
from pathlib import Path

import tomli

from lab.processes import wait_until
from rankwatch.producers.kafka.client import ensure_topics
from rankwatch.producers.kafka.survey import survey
from rankwatch.settings import Settings

ROOT = Path(__file__).parents[1]
TRACE = """\
{"ev":"meta","ts":1,"v":1,"rank":0,"world":1,"job":"slim"}
{"ev":"B","ts":2,"id":0,"cat":"step","name":"step","step":0}
{"ev":"E","ts":3,"id":0}
"""


def copied_sources():
    lines = re.findall(
        r"^COPY (?!--from)(.+) (\S+)$", (ROOT / "docker/Dockerfile").read_text(), re.M
    )
    return [(source, target) for sources, target in lines for source in sources.split()]


def test_the_sidecars_ranges_are_the_projects():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["dependency-groups"]["sidecar"]) < set(project["project"]["dependencies"])


def test_the_build_context_is_what_the_dockerfile_copies():
    allowed = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M)
    assert sorted(allowed) == sorted(source for source, _ in copied_sources())


def test_the_sidecars_install_steps_give_a_working_producer(kafka, prefix, spawn, tmp_path):
    source, venv, traces = tmp_path / "src", tmp_path / "venv", tmp_path / "traces"
    source.mkdir()
    for name, target in copied_sources():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    install = spawn("sidecar", venv, program=["sh", "install.sh"], cwd=source, env={"PATH": path})
    assert install.wait(600) == 0
    installed = {each.name for each in venv.glob("lib/*/site-packages/*")}
    assert "kafka" in installed
    assert not installed & {"faust", "redis", "aiohttp", "rich", "pip"}

    traces.mkdir()
    (traces / "rank0.jsonl").write_text(TRACE)
    slim = {"program": [venv / "bin" / "rankwatch"], "cwd": tmp_path}
    env = {"RANKWATCH_KAFKA": kafka.address, "RANKWATCH_PREFIX": prefix}
    tail = spawn("tail", traces, "--state-dir", tmp_path / "state", env=env, **slim)
    capture = spawn("run", "--install", tmp_path / "capture", **slim)
    worker = spawn("worker", **slim)

    settings = Settings(kafka=kafka.address, prefix=prefix)
    ensure_topics(settings)
    wait_until(
        lambda: any(each.lag for each in survey(settings, "worker").topics), what="a message"
    )
    assert (tail.stop(), capture.wait(60), worker.wait(60)) == (0, 0, 2)
    assert "install rankwatch in full" in worker.err
