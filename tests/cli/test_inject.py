import os
import subprocess
import sys
from pathlib import Path

import orjson
import pytest
from ruamel.yaml import YAML

from rankwatch.cli.config import resolve
from rankwatch.cli.kubernetes import manifests
from rankwatch.errors import RankwatchError
from rankwatch.producers.identity import identity_of
from tests.support.kubernetes import documents
from tests.support.pods import (
    LABELLED,
    container,
    environment,
    init_names,
    injected,
    launch,
    pod,
    run_inject,
)

EXAMPLES = Path(__file__).parents[2] / "examples" / "kubernetes"
LWS = "leaderworkerset.sigs.k8s.io"
OURS = ["rankwatch-install", "rankwatch"]
SHOW_PATH = [sys.executable, "-c", "import os; print(os.environ['PYTHONPATH'])"]
JOB = """\
# Before the first document.
---
kind: ConfigMap
data:   {odd:    spacing}
--- # The job.
kind: Job
spec:
  template:
    spec:
      # Above the containers.
      containers:
      - name: trainer  # Beside a name.
        image: 'llama:1'
        command: [torchrun]
        tty: yes
      volumes:
      - name: keys
        secret: {secretName: keys, defaultMode: 0440}
# At the end.
"""


def specs(node):
    if isinstance(node, dict) and "containers" in node:
        return [node]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [spec for child in children for spec in specs(child)]


@pytest.mark.parametrize(
    ("name", "count"),
    [("indexed-job", 1), ("jobset", 1), ("pytorchjob", 2), ("trainer", 1), ("volcano", 2)],
)
def test_each_launcher_gets_the_sidecar_once_however_often_it_is_injected(name, count):
    once = run_inject("", str(EXAMPLES / f"{name}.yaml")).stdout
    assert [init_names(spec) for spec in specs(documents(once))] == [OURS] * count
    for spec in specs(documents(once)):
        assert spec["containers"][0]["volumeMounts"][0] == {"name": "shm", "mountPath": "/dev/shm"}
        assert spec["volumes"][0] == {"name": "shm", "emptyDir": {"medium": "Memory"}}
    again = run_inject(once)
    assert again.stdout == once
    assert "left as it is" in again.stderr


def test_no_line_is_lost_but_the_command():
    before, after = JOB.splitlines(), run_inject(JOB).stdout.splitlines()
    assert [line for line in before if line not in after] == ["        command: [torchrun]"]
    assert after[:5] == before[:5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_on_windows_gives_the_same(encoding):
    assert run_inject(JOB.replace("\n", "\r\n").encode(encoding)).stdout == run_inject(JOB).stdout


def test_json_stays_json():
    listed = orjson.loads(run_inject({"kind": "List", "items": [pod(), pod()]}).stdout)
    assert [init_names(spec) for spec in specs(listed)] == [OURS] * 2


@pytest.mark.parametrize("prefix", ["no", "on", "y", "007", "1_000"])
def test_added_strings_stay_strings_in_the_yaml_of_kubernetes(prefix):
    text = run_inject(JOB, "--prefix", prefix).stdout.partition("--- # The job.")[2]
    [spec] = specs(YAML(typ="safe", pure=True).load(f"%YAML 1.1\n---{text}"))
    assert {"name": "RANKWATCH_PREFIX", "value": prefix} in spec["initContainers"][1]["env"]


def test_anchors_carry_nothing_from_one_pod_to_another():
    text = """\
master:
  metadata: {labels: {rankwatch.io/inject: "true"}}
  spec: &spec
    containers: [&trainer {name: a, command: [x], env: &env [{name: A, value: b}]}]
worker:
  metadata: {labels: {rankwatch.io/inject: "true"}}
  spec: {<<: *spec, hostname: w}
other:
  spec:
    containers: [{<<: *trainer, name: b}]
"""
    master, worker, other = specs(injected(text))
    assert init_names(master) == OURS
    assert worker == master | {"hostname": "w"}
    assert other == documents(text)[0]["other"]["spec"]


@pytest.mark.parametrize(
    ("labels", "chosen"),
    [(["", "", "false"], [True, True, False]), (["true", "", "false"], [True, False, False])],
)
def test_labels_choose_the_pods(labels, chosen):
    pods = [pod(labels={"rankwatch.io/inject": label} if label else {}) for label in labels]
    assert [bool(init_names(spec)) for spec in specs(injected({"items": pods}))] == chosen


def test_injected_pods_gain_the_label_and_their_selectors_do_not():
    text = """\
selector: {matchLabels: &labels {app: llama}}
shared:
  metadata: {labels: *labels}
  spec: {containers: [name: a]}
bare:
  spec: {containers: [name: a]}
"""
    result = injected(text)
    assert result["selector"] == {"matchLabels": {"app": "llama"}}
    assert result["shared"]["metadata"]["labels"] == {"app": "llama"} | LABELLED
    assert result["bare"]["metadata"]["labels"] == LABELLED


def test_a_spec_that_cannot_be_labelled_is_warned_of():
    assert "no place for labels" in run_inject("podSpec: {containers: [name: a]}").stderr


@pytest.mark.parametrize("name", ["my.var", "a-b", "1st"])
def test_a_variable_that_a_shell_would_drop_reaches_the_trainer(tmp_path, name):
    show = [sys.executable, "-c", f"import os; print(os.environ[{name!r}])"]
    result = run_inject(pod(container(command=show, env=[{"name": name, "value": "kept"}])))
    [made] = documents(result.stdout)
    words, env = launch(made, made["spec"]["containers"][0], tmp_path)
    assert subprocess.check_output(words, env=env, text=True) == "kept\n"
    assert env["PYTHONPATH"] == str(tmp_path / "rankwatch" / "capture")
    assert name in result.stderr


REFERENCE = {"valueFrom": {"configMapKeyRef": {"name": "paths", "key": "PYTHONPATH"}}}
ENV_FROM = {"envFrom": [{"configMapRef": {"name": "paths"}}]}


@pytest.mark.parametrize(
    ("fields", "annotations", "in_image", "kept"),
    [
        ({"command": SHOW_PATH}, {}, "/my code:/b", ["/my code", "/b"]),
        ({"command": SHOW_PATH}, {}, "", []),
        ({"command": SHOW_PATH, **ENV_FROM}, {}, "", ["/stored"]),
        (ENV_FROM, {}, "", ["/stored"]),
        ({"env": [{"name": "PYTHONPATH", "value": "/src"}]}, {}, "/hidden", ["/src"]),
        ({"env": [{"name": "PYTHONPATH", **REFERENCE}]}, {}, "", ["/stored"]),
        ({}, {"rankwatch.io/pythonpath": "/megatron"}, "/megatron", ["/megatron"]),
    ],
)
def test_the_trainers_pythonpath_survives(tmp_path, fields, annotations, in_image, kept):
    result = injected(pod(container(**fields), annotations=annotations))
    trainer = {"command": SHOW_PATH} | result["spec"]["containers"][0]
    words, env = launch(result, trainer, tmp_path, {"paths": {"PYTHONPATH": "/stored"}})
    seen = subprocess.check_output(words, env={"PYTHONPATH": in_image} | env, text=True)
    assert seen.strip().split(":") == [str(tmp_path / "rankwatch" / "capture"), *kept]


def test_a_pythonpath_that_may_be_lost_is_warned_of():
    assert "rankwatch.io/pythonpath" in run_inject(pod()).stderr
    assert not run_inject(pod(container(command=["torchrun"]))).stderr


def test_a_failed_install_holds_up_neither_pod_nor_trainer(tmp_path):
    result = injected(pod(container(command=[sys.executable, "-c", "raise SystemExit(7)"])))
    (tmp_path / "rankwatch").mkdir()
    (tmp_path / "rankwatch" / "capture").write_text("in the way")
    path = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    installer, trainer = [
        subprocess.run(words, env=env | path, capture_output=True, text=True)
        for key in ("initContainers", "containers")
        for words, env in [launch(result, result["spec"][key][0], tmp_path)]
    ]
    assert "cannot put the capture" in installer.stderr
    assert (installer.returncode, trainer.returncode) == (0, 7)
    assert (tmp_path / "rankwatch" / "traces").stat().st_mode & 0o777 == 0o777


BATCH = {"batch.kubernetes.io/job-name": "llama-workers-0"}


@pytest.mark.parametrize(
    ("labels", "annotations", "job"),
    [
        (BATCH, {}, "llama-workers-0"),
        ({"training.kubeflow.org/job-name": "llama"}, {}, "llama"),
        ({"volcano.sh/job-name": "llama"}, {}, "llama"),
        (BATCH | {"jobset.sigs.k8s.io/jobset-name": "llama"}, {}, "llama"),
        (BATCH | {"rankwatch.io/job": "mine"}, {}, "mine"),
        (BATCH | {"rankwatch.io/job": "mine"}, {"rankwatch.io/job": "run 7"}, "run 7"),
        ({"ray.io/cluster": "tune-b4x9z"}, {}, "tune-b4x9z"),
        ({f"{LWS}/name": "vllm", f"{LWS}/group-index": "1"}, {}, "vllm-1"),
    ],
)
def test_the_sidecar_learns_its_job(labels, annotations, job):
    result = injected(pod(labels=LABELLED | labels, annotations=annotations, nodeName="gpu-3"))
    result["metadata"]["namespace"] = "research"
    env = environment(result, result["spec"]["initContainers"][1])
    assert identity_of(resolve({}, env, None), env).job() == f"research/{job}"


def test_a_command_that_kuberay_rewrites_gets_no_shell():
    template = {"spec": {"containers": [{"name": "ray", "command": ["./prepare.sh"]}]}}
    cluster = injected({"spec": {"workerGroupSpecs": [{"template": template}]}})
    [ray] = cluster["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert ray["command"] == ["./prepare.sh"]
    assert {"name": "PYTHONPATH", "value": "/rankwatch/capture"} in ray["env"]


def test_credentials_stay_out_of_the_manifest(monkeypatch):
    monkeypatch.setenv("RANKWATCH_KAFKA_PASSWORD", "hunter2")
    assert "hunter2" not in run_inject(JOB, "--kafka-sasl", "PLAIN", "--secret", "login").stdout


@pytest.mark.parametrize(
    ("manifest", "flags", "message"),
    [
        ("", (), "holds no pod"),
        ("kind: TrainJob\npodTemplateOverrides: [spec: {containers: [name: a]}]", (), "runtime"),
        (JOB.replace("tty: yes", "tty: yes: no"), (), "standard input:15: not valid YAML"),
        (JOB.replace("tty: yes", "image: again"), (), "standard input:15: .*duplicate key"),
        (JOB.replace("tty: yes", "env: {A: b}"), (), "standard input:9: `env` is not a list"),
        ("a: &a [*a]\nb: [", (), "not valid YAML"),
        (b"caf\xe9: 1", (), "not UTF-8"),
        (pod(annotations={"rankwatch.io/container": "x"}), (), "name one of trainer"),
        (JOB, ("absent.yaml",), "cannot read absent.yaml"),
        (JOB, ("--volume-size", "2GB"), "such as 512Mi"),
        (JOB, ("--memory", "63Mi"), "64Mi or more"),
        (JOB, ("--memory", "256m"), "such as 512Mi"),
        (pod(resources={"requests": {"cpu": "two"}}), (), "input:1: 'two' .* not a quantity"),
        (JOB, ("--cpu", "two"), "such as 200m"),
        (JOB, ("--kafka", ""), "needs brokers"),
        (JOB, ("--kafka-sasl", "PLAIN"), "--secret"),
    ],
)
def test_bad_input_is_refused_with_cause_and_remedy(manifest, flags, message):
    with pytest.raises(RankwatchError, match=message):
        run_inject(manifest, *flags)


def test_a_document_that_aliases_make_huge_is_refused_as_such(monkeypatch):
    monkeypatch.setattr(manifests, "_MAX_NODES", 20)
    with pytest.raises(RankwatchError, match="input:1: the document has over 20 nodes"):
        run_inject("a: &a [1, 2, 3, 4]\nb: [*a, *a, *a, *a]")
