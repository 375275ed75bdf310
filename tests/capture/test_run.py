"""`rankwatch run`, and the folder that it puts on PYTHONPATH."""

import ast
import sys

import pytest

import rankwatch
from lab.processes import wait_until
from rankwatch.cli.commands.run import default_job
from rankwatch.producers.capture import install


def test_the_exit_code_and_signals_are_the_commands(tmp_path, spawn):
    failing = spawn("run", "--", "sh", "-c", "exit 42", cwd=tmp_path)
    waiting = spawn("run", "sh", "-c", "echo up; exec sleep 600", cwd=tmp_path)
    wait_until(lambda: waiting.out)
    assert (failing.wait(60), waiting.stop()) == (42, -15)


def test_a_users_sitecustomize_runs_once_behind_two_captures(tmp_path, spawn):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); MARK = 1")
    installer = spawn("run", "--install", tmp_path / "sidecar")
    assert installer.wait(60) == 0
    code = (
        "import sys, sitecustomize;"
        "print(sitecustomize.MARK, 'rankwatch_capture' in sys.modules, 'torch' in sys.modules)"
    )
    env = {"PYTHONPATH": f"{installer.out.strip()}:{tmp_path}"}
    job = spawn("run", "--dir", tmp_path / "traces", "--", sys.executable, "-c", code, env=env)
    assert job.wait(60) == 0
    # The first line is from rankwatch's own interpreter.
    assert job.out.splitlines()[-2:] == ["mine", "1 True False"]
    (line,) = wait_until(lambda: job.err.endswith("\n") and job.err).splitlines()
    assert "without any rank" in line
    assert job.out.count("mine") <= 2
    assert [path.name for path in (tmp_path / "traces").iterdir()] == [".capture"]


def test_the_job_runs_where_no_trace_can_be_written(tmp_path, spawn):
    (tmp_path / "file").touch()
    job = spawn("run", "--dir", tmp_path / "file", "--", "echo", "trained")
    assert (job.wait(60), job.out, job.err.count("tracing is off")) == (0, "trained\n", 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "give either"), (["no-such-program"], "cannot run"), (["--install", "."], "is not")],
)
def test_mistakes_get_one_line(tmp_path, spawn, words, message):
    (tmp_path / "sitecustomize.py").write_text("# the user's own")
    run = spawn("run", *words, cwd=tmp_path)
    assert run.wait(60) == 2
    (line,) = run.err.splitlines()
    assert message in line


def test_the_installed_folder_is_readable_by_all_and_parses_as_python_3_9(tmp_path):
    install(tmp_path)
    install(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    for path in tmp_path.rglob("*"):
        assert path.stat().st_mode & 0o044 == 0o044
        if path.is_file():
            for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
                if isinstance(node, ast.ImportFrom) and not node.level:
                    assert node.module.partition(".")[0] in {*sys.stdlib_module_names, "torch"}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("torchrun --node-rank 3 src/train.py --config big.py", "train"),
        ("python -m torch.distributed.run -m llama.pretrain", "llama.pretrain"),
        ("./launch.sh", "launch"),
    ],
)
def test_default_job(command, name):
    assert default_job(command.split()) == name


def test_marks_do_nothing_without_the_capture():
    @rankwatch.step()
    def train(batch):
        with rankwatch.phase("data"):
            return 1 / batch

    assert [train(1), train(2)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        train(0)
