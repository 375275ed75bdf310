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
        "llama-70b",
    ],
)
def test_pods_of_each_launcher_give_their_job(pod):
    assert job_of_pod(pod) == "llama-70b"


def test_under_slurm_nameless_traces_meet_those_of_the_capture():
    env = {"SLURM_JOB_ID": "81", "SLURM_JOB_NAME": "llama", "SLURMD_NODENAME": "gpu-7"}
    identity = identity_of(Settings(), env)
    assert identity.job() == identity.job(job_name(env)) == "llama-81"
    assert identity.job("llama-80") == "llama-80"
    assert identity.origin == Origin("gpu-7")
    assert identity_of(Settings(node="given"), env).origin == Origin("given")
