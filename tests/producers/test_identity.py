import pytest

from rankwatch.batches import Origin
from rankwatch.producers.capture.runtime.identity import job_name
from rankwatch.producers.identity import identity_of, job_of_pod
from rankwatch.settings import Settings

POD = {"pod": "llama-worker-3", "namespace": "ml"}


@pytest.mark.parametrize(
    ("settings", "traced", "job"),
    [
        ({**POD, "job": "mine", "job_labels": "label"}, "traced", "mine"),
        ({**POD, "job_labels": ",$(A), label ,other"}, "traced", "ml/label"),
        ({**POD, "job_labels": "$(A),,"}, "traced", "ml/traced"),
        ({**POD, "job_labels": ",,-"}, "traced", "ml/traced"),
        ({**POD, "job_labels": ",,vllm-1"}, "traced", "ml/vllm-1"),
        (POD, "ml/traced", "ml/traced"),
        (POD, None, "ml/llama"),
        ({}, "traced", "traced"),
        ({}, None, "default"),
    ],
)
def test_the_job_comes_from_the_strongest_source(settings, traced, job):
    assert identity_of(Settings(**settings), {}).job(traced) == job


@pytest.mark.parametrize(
    "pod",
    [
        "llama-70b-master-0",
        "llama-70b-worker-12",
        "llama-70b-node-0-3-x7k2p",
        "llama-70b-workers-1-0-bq9zt",
        "llama-70b-3-x7k2p",
        "llama-70b-launcher-x7k2p",
        "llama-70b-x7k2p",
        "llama-70b-2",
        "llama-70b-0",
        "llama-70b-0-3",
        "llama-70b-head-x7k2p",
        "llama-70b-workergroup-worker-x7k2p",
        "llama-70b-small-group-worker-x7k2p",
        "llama-70b-worker-gpu-group-x7k2p",
        "llama-70b",
    ],
)
def test_pods_of_each_launcher_give_their_job(pod):
    assert job_of_pod(pod) == "llama-70b"


def test_the_pods_of_a_rayjob_give_its_cluster_whatever_their_group_is_called():
    pods = ("tune-b4x9z-head-x7k2p", "tune-b4x9z-h100-spot-worker-bq9zt")
    assert set(map(job_of_pod, pods)) == {"tune-b4x9z"}


def test_statefulsets_that_differ_in_a_number_stay_apart():
    assert [job_of_pod("run-1-3"), job_of_pod("run-2-3")] == ["run-1", "run-2"]


def test_under_slurm_nameless_traces_meet_those_of_the_capture():
    env = {"SLURM_JOB_ID": "81", "SLURM_JOB_NAME": "llama", "SLURMD_NODENAME": "gpu-7"}
    identity = identity_of(Settings(), env)
    assert identity.job() == identity.job(job_name(env)) == "llama-81"
    assert identity.job("llama-80") == "llama-80"
    assert identity.origin == Origin("gpu-7")
    assert identity_of(Settings(node="given"), env).origin == Origin("given")
