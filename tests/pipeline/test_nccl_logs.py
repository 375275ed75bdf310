"""`rankwatch watch` on NCCL debug logs alone, which show enqueues and carry no times."""

import orjson

from lab.cluster import Cluster
from lab.processes import wait_until
from tests.support.logs import call, init
from tests.support.tailing import append


def test_it_names_the_rank_that_stopped_enqueueing(tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    hosts = ["node-a", "node-a", "node-b", "node-b"]

    def write(line, ranks=range(4)):
        for rank in ranks:
            append(folder / f"nccl.{rank}.log", line(rank, host=hosts[rank]).encode())

    write(init)
    with Cluster(tmp_path) as cluster:
        for _ in range(60):
            write(call)
        write(call, ranks=(0, 1, 3))
        watch = cluster.start("watch", folder, "--json")
        wait_until(lambda: watch.out.endswith("\n"), what="the verdict")

        incident = orjson.loads(watch.out.splitlines()[0])
        assert (incident["kind"], incident["culprits"]) == ("hang", [2])
        assert (incident["hosts"], incident["waiting"]) == (["node-b"], [0, 1, 3])

        def resolved():
            return orjson.loads(watch.out.rpartition("\n")[0].splitlines()[-1])["resolved_ns"]

        write(call, ranks=(2,))
        wait_until(lambda: write(call) or resolved(), what="the recovery")
        assert watch.stop() == 0
        assert "Traceback" not in watch.err
