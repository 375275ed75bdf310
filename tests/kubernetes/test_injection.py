"""The admission policy on a real API server, and its agreement with `rankwatch inject`."""

import pytest

from lab.processes import wait_until
from tests.support.kubernetes import CHART, Refused, documents, render
from tests.support.pods import container, init_names, injected, injecting, pod, run_inject

OURS = ["rankwatch-install", "rankwatch"]
VALUES = {
    "prefix": "no",
    "settings": {"partitions": 32, "replication": 2},
    "kafka": {
        "bootstrap": "a:9093,b:9093",
        "tls": True,
        "saslMechanism": "SCRAM-SHA-512",
        "existingSecret": "workers",
    },
    "sidecar": {
        "image": {"repository": "example.com/sidecar", "tag": "7", "pullPolicy": "Always"},
        "resources": {"cpu": "1", "memory": "300Mi"},
        "volumeSizeLimit": "0.5Gi",
        "existingSecret": "producers",
    },
}
FLAGS = (
    *("--prefix", "no", "--partitions", "32", "--replication", "2", "--kafka", "a:9093,b:9093"),
    *("--kafka-tls", "--kafka-sasl", "SCRAM-SHA-512", "--secret", "producers"),
    *("--image", "example.com/sidecar:7", "--pull-policy", "Always"),
    *("--cpu", "1", "--memory", "300Mi", "--volume-size", "512Mi"),
)
GPU = {"limits": {"nvidia.com/gpu": 8}}
FROM_MAP = {"configMapKeyRef": {"name": "paths", "key": "python", "optional": True}}


def with_env(*items, **fields):
    return container(env=[{"name": name, **rest} for name, rest in items], **fields)


def asking(name="trainer", bound="requests", **amounts):
    return container(name, resources={bound: amounts})


PODS = {
    "bare": pod(),
    "command": pod(container(command=["torchrun"], args=["train.py"])),
    "path": pod(with_env(("A", {}), ("PYTHONPATH", {"value": "/src:$(A)"}), command=["x"])),
    "empty-path": pod(with_env(("PYTHONPATH", {}))),
    "repeated-path": pod(with_env(*[("PYTHONPATH", {"value": path}) for path in ("/a", "/b")])),
    "referenced-path": pod(with_env(("PYTHONPATH", {"valueFrom": FROM_MAP}), ("B", {}))),
    "env-from": pod(container(envFrom=[{"configMapRef": {"name": "paths"}}])),
    "annotated-path": pod(container(command=["x"]), annotations={"rankwatch.io/pythonpath": "/m"}),
    "no-shell": pod(container(command=["x"]), annotations={"rankwatch.io/pythonpath": ""}),
    "dotted-name": pod(with_env(("my.var", {"value": "1"}), command=["x"])),
    "dashed-name": pod(with_env(("A", {}), ("a-b", {"value": "1"}), command=["x"])),
    "exact-room": pod(
        asking(cpu="100m", memory="1Gi"),
        asking("b", "limits", cpu=0.2),
        resources={"requests": {"cpu": "1.3", "memory": "1324Mi"}},
    ),
    "pod-limits": pod(resources={"limits": {"cpu": 8, "memory": "1Ti"}}),
    "pod-memory-limit": pod(resources={"limits": {"memory": "64G"}}),
    "own-cap": pod(with_env(("RANKWATCH_TRACE_MAX_MB", {"value": "3"}))),
    "nccl": pod(
        with_env(("PYTHONPATH", {"valueFrom": FROM_MAP}), ("NCCL_DEBUG", {"valueFrom": FROM_MAP})),
        annotations={"rankwatch.io/nccl-log": "true"},
    ),
    "gpu-second": pod(container("proxy"), container(resources=GPU)),
    "named": pod(
        container(resources=GPU), container("b"), annotations={"rankwatch.io/container": "b"}
    ),
    "pod-user": pod(securityContext={"runAsUser": 1000680000}),
    "own-user": pod(container(securityContext={"runAsUser": 7}), securityContext={"runAsUser": 8}),
    "furnished": pod(
        container(volumeMounts=[{"name": "data", "mountPath": "/data"}]),
        initContainers=[container("fetch")],
        volumes=[{"name": "data", "emptyDir": {}}],
    ),
}
FULL = {
    "cpu": pod(asking(cpu=7.001), resources={"requests": {"cpu": 8}}),
    "memory": pod(
        asking(bound="limits", memory="1Gi"), resources={"requests": {"memory": "1.2Gi"}}
    ),
    "small-limit": pod(resources={"limits": {"cpu": "500m"}}),
    "implied-request": pod(asking(cpu=1), resources={"limits": {"memory": "64Gi"}}),
    "other-sidecar": pod(
        asking(cpu=1),
        initContainers=[asking("proxy", cpu=1) | {"restartPolicy": "Always"}],
        resources={"requests": {"cpu": 2}},
    ),
}


def unlabelled(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"labels": {}}}


def as_list(pods):
    return [item | {"metadata": item["metadata"] | {"name": name}} for name, item in pods.items()]


class TestPolicy:
    @pytest.fixture(scope="class")
    @staticmethod
    def admit(apiserver):
        with injecting(apiserver, VALUES):
            restricted = apiserver.namespace()

            def admit(pods, namespace=restricted):
                return [item["spec"] for item in apiserver.create(pods, namespace, dry_run=True)]

            yield admit

    def test_labelled_pods_get_the_sidecar_once_and_pass_the_restricted_profile(self, admit):
        for name, spec in zip(PODS, admit(as_list(PODS)), strict=True):
            assert init_names(spec) == init_names(PODS[name]["spec"]) + OURS, name
            sidecar = spec["initContainers"][-1]
            assert sidecar["restartPolicy"] == "Always"
            assert not [key for key in sidecar if key.endswith("Probe")]
            sources = [item.get("valueFrom", {}).get("secretKeyRef") for item in sidecar["env"]]
            assert [source["optional"] for source in sources if source] == [True] * 4

    def test_inject_gives_the_same_pods(self, admit):
        by_hand = [unlabelled(injected(item, *FLAGS)) for item in as_list(PODS)]
        for name, ours, theirs in zip(PODS, admit(by_hand), admit(as_list(PODS)), strict=True):
            assert ours == theirs, name

    def test_a_pod_that_has_the_sidecar_gets_no_second(self, admit):
        by_hand = injected(unlabelled(PODS["command"]))
        assert by_hand["metadata"]["labels"] == PODS["command"]["metadata"]["labels"]
        again, plain = admit(as_list({"again": by_hand, "plain": unlabelled(by_hand)}))
        assert again == plain

    def test_a_pod_without_room_is_admitted_as_it_is(self, admit):
        pods = as_list(FULL)
        assert admit(pods) == admit([unlabelled(item) for item in pods])
        for item in pods:
            result = run_inject(item, *FLAGS)
            assert documents(result.stdout) == [item]
            assert "no room" in result.stderr

    def test_other_pods_are_untouched(self, admit):
        taken = [{"name": "mine", "mountPath": "/rankwatch"}]
        pods = {
            "unlabelled": pod(labels={}),
            "declined": pod(labels={"rankwatch.io/inject": "false"}),
            "typo": pod(annotations={"rankwatch.io/container": "absent"}),
            "taken": pod(container(volumeMounts=taken), volumes=[{"name": "mine", "emptyDir": {}}]),
        }
        for sent, spec in zip(pods.values(), admit(as_list(pods)), strict=True):
            assert not init_names(spec)
            assert len(spec.get("volumes", [])) == len(sent["spec"].get("volumes", []))
            assert "env" not in spec["containers"][0]

    def test_a_guaranteed_pod_stays_one(self, apiserver, admit):
        fixed = {bound: {"cpu": "8", "memory": "64Gi"} for bound in ("requests", "limits")}
        created = apiserver.create(pod(container(resources=fixed)), apiserver.namespace())
        assert init_names(created["spec"]) == OURS
        assert created["status"]["qosClass"] == "Guaranteed"

    def test_the_sidecar_is_not_root_beside_a_trainer_that_is(self, apiserver, admit):
        root = pod(securityContext={"runAsUser": 0, "runAsNonRoot": False})
        [spec] = admit([root], apiserver.namespace(profile="baseline"))
        assert [item["securityContext"]["runAsUser"] for item in spec["initContainers"]] == [
            65532
        ] * 2


def test_the_defaults_of_chart_and_inject_agree(apiserver):
    with injecting(apiserver, {"kafka": {"bootstrap": "kafka:9092"}}) as namespace:
        pods = as_list({"policy": pod(), "by-hand": unlabelled(injected(pod()))})
        by_policy, by_hand = apiserver.create(pods, namespace, dry_run=True)
    assert by_policy["spec"] == by_hand["spec"]


def test_the_injected_indexed_job_example_is_valid(apiserver):
    text = (CHART.parents[1] / "examples" / "kubernetes" / "indexed-job.yaml").read_text()
    objects = documents(run_inject(text).stdout)
    _, job = apiserver.create(objects, apiserver.namespace(profile="baseline"), dry_run=True)
    assert init_names(job["spec"]["template"]["spec"]) == OURS


@pytest.mark.parametrize(
    ("arguments", "version"),
    [
        ((), "v1beta1"),
        (("--kube-version", "1.36.0"), "v1"),
        (("--api-versions", "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"), "v1"),
    ],
)
def test_the_policy_has_the_version_that_the_cluster_serves(arguments, version):
    objects = render({"injection": {"enabled": True}}, *arguments)
    versions = [item["apiVersion"] for item in objects if item["kind"].startswith("Mutating")]
    assert versions == [f"admissionregistration.k8s.io/{version}"] * 2


def test_a_cluster_without_the_policy_is_told_the_remedy():
    with pytest.raises(AssertionError, match="use `rankwatch inject`"):
        render({"injection": {"enabled": True}}, "--api-versions", "v1/Pod")


def test_a_pod_whose_sidecar_has_lost_its_restart_policy_is_refused(apiserver):
    """As an older mutating webhook leaves it. It would block training for ever."""
    with injecting(apiserver, {}) as namespace:
        broken = apiserver.create(pod(), namespace, dry_run=True)
        del broken["spec"]["initContainers"][-1]["restartPolicy"]

        def is_refused():
            try:
                apiserver.create(broken, namespace, dry_run=True)
            except Refused as refusal:
                return "has lost its restartPolicy" in str(refusal)

        wait_until(is_refused, 30, "the refusal")
