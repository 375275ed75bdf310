import os
import sys
from pathlib import Path

from lab.cluster import Cluster
from lab.processes import wait_until
from tests.support import torch_jobs


def test_the_slurm_wrapper_reports_its_job_to_the_end(tmp_path, spawn, kafka, redis_server, prefix):
    services = {"kafka": kafka.address, "redis": redis_server.url, "prefix": prefix}
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TMPDIR": scratch,
        "RANKWATCH_KAFKA": kafka.address,
        "RANKWATCH_PREFIX": prefix,
        "SLURM_JOB_NAME": "llama",
        "SLURM_JOB_ID": "4711",
        "SLURMD_NODENAME": "gpu-17",
        **torch_jobs.QUIET,
    }
    job = torch_jobs.torchrun(torch_jobs.EXAMPLE, "--steps=30", ranks=1)
    with Cluster(tmp_path, **services, partitions=1) as cluster:
        cluster.start_workers(1)
        node = spawn(*job, program=[torch_jobs.ROOT / "examples/slurm/watched.sh"], env=env)
        assert node.wait(torch_jobs.TIMEOUT_S) == 0
        wait_until(lambda: (seen := cluster.job()) and seen.state == "finished")
        assert cluster.job().job == "llama-4711"
    assert not list(scratch.glob("rankwatch.*"))
