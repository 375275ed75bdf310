"""`launcher SCENARIO RANKS`: imports torch once, and forks the ranks in the current folder."""

import os
import resource
import sys

import torch._dynamo  # noqa: F401  (Every optimizer imports it, which takes seconds.)

from lab.gpu import calls, faults, rank, training


def main() -> None:
    name, world = sys.argv[1], int(sys.argv[2])
    (scenario,) = {vars(m)[name] for m in (calls, faults, training) if name in vars(m)}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    children = {}
    for number in range(world):
        if not (pid := os.fork()):
            os.environ.update(RANK=str(number), WORLD_SIZE=str(world))
            scenario(rank.Rank(number, world))
            return
        children[pid] = number
    failed = False
    while children:
        pid, status = os.wait()
        print(
            f"rank {children.pop(pid)} exited with {os.waitstatus_to_exitcode(status)}", flush=True
        )
        if status:
            failed = True
            rank.report("failed")
    os._exit(failed)


if __name__ == "__main__":
    main()
