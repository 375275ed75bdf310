"""A producer's node and pod go only on the ranks that run where it does."""

import socket

import pytest

from rankwatch.batches import Origin
from rankwatch.producers.identity import identity_of
from rankwatch.settings import Settings
from tests.support.tailing import Bench, begins, header

SLURM = {"SLURM_JOB_ID": "81", "SLURMD_NODENAME": "gpu-0"}
BATCH_SCRIPT = {**SLURM, "SLURM_JOB_NUM_NODES": "4"}
SRUN = {**BATCH_SCRIPT, "SLURM_STEP_NUM_NODES": "4"}
POD = {"node": "gpu-0", "pod": "w-0", "namespace": "ml"}


def batches(folder, monkeypatch, settings, environ, hosts):
    """The batch of each rank, from a tailer on the host `me.cluster`."""
    monkeypatch.setattr(socket, "gethostname", lambda: "me.cluster")
    for rank, host in enumerate(hosts):
        (folder / str(rank)).write_bytes(header(rank, host=host) + begins(0, 1))
    bench = Bench([folder], identity=identity_of(Settings(**settings), environ))
    by_rank = {chunk.meta.rank: batch for batch in bench.poll() for chunk in batch.chunks}
    return [by_rank[rank] for rank in range(len(hosts))]


@pytest.mark.parametrize(
    ("settings", "environ", "hosts", "blamed"),
    [
        ({}, SLURM, ["gpu-0", "gpu-2"], ["gpu-0", "gpu-2"]),
        ({}, SLURM, ["me", "other", None], ["gpu-0", "other", "unknown"]),
        ({}, SLURM, ["me.cluster", "me.abroad"], ["gpu-0", "me.abroad"]),
        ({}, SLURM, ["other"], ["other"]),
        ({}, SRUN, [None], ["gpu-0"]),
        ({}, BATCH_SCRIPT, [None], ["unknown"]),
        ({"node": "given"}, BATCH_SCRIPT, [None], ["given"]),
        ({"node": "given"}, SLURM, ["container", "container"], ["given", "given"]),
        ({"node": "given"}, {}, ["me", "other"], ["given", "other"]),
        ({"node": "login"}, {}, ["a", "b"], ["a", "b"]),
        (POD, {}, ["w-0", None], ["gpu-0", "gpu-0"]),
    ],
)
def test_the_node_of_each_rank(tmp_path, monkeypatch, settings, environ, hosts, blamed):
    found = batches(tmp_path, monkeypatch, settings, environ, hosts)
    assert [batch.origin.node or batch.host for batch in found] == blamed


def test_another_pod_on_a_shared_volume_gets_only_the_namespace(tmp_path, monkeypatch):
    ours, other = batches(tmp_path, monkeypatch, POD, {}, ["w-0", "w-1"])
    assert (ours.origin, other.origin) == (Origin(**POD), Origin(namespace="ml"))


def test_a_container_that_restarts_under_a_new_name_keeps_the_given_node(tmp_path):
    for host in ("3f2a", "9c1b"):
        (tmp_path / host).write_bytes(header(0, proc=host, host=host) + begins(0, 1))
    bench = Bench([tmp_path], identity=identity_of(Settings(node="given"), {}))
    assert [batch.origin.node for batch in bench.poll()] == ["given", "given"]
