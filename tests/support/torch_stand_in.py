"""Stands in for CUDA and NCCL, with a device that runs only when the test says so."""

from collections import namedtuple
from types import SimpleNamespace

Device = namedtuple("Device", "type index")
SUCCESS, TIMEOUT, COMM_ERROR = range(3)


class Cuda:
    """One stream. It has no `synchronize`, so code that would block fails."""

    def __init__(self):
        self.queued = []
        self.now_ms = 0.0
        self.capturing = False
        cuda = self

        class Event:
            def __init__(self, enable_timing):
                self.at_ms = None

            def record(self, stream):
                assert not cuda.capturing, "an event was recorded into a graph"
                cuda.queued.append(self)

            def query(self):
                assert not cuda.capturing, "a query invalidated a graph capture"
                return self.at_ms is not None

            def elapsed_time(self, later):
                return later.at_ms - self.at_ms

        class CUDAGraph:
            def capture_begin(self):
                cuda.capturing = True

            def capture_end(self):
                cuda.capturing = False

            def replay(self):
                pass

        self.Event, self.CUDAGraph = Event, CUDAGraph

    def run(self, *gaps_ms):
        """The device reaches the next events, each after its gap."""
        for gap_ms in gaps_ms:
            self.now_ms += gap_ms
            self.queued.pop(0).at_ms = self.now_ms

    def current_stream(self, device):
        return None

    def current_device(self):
        return 0

    def is_current_stream_capturing(self):
        return self.capturing


class Work:
    """As on NCCL, an error completes it too, and only its future result tells the two apart."""

    completed = False

    def __init__(self):
        self.marks = []

    @staticmethod
    def unbox(boxed):
        return boxed.work

    def get_future_result(self):
        marks = self.marks
        return SimpleNamespace(done=lambda: bool(marks), value=lambda: marks[0])

    def is_completed(self):
        return self.completed

    def wait(self):
        return True


class Keys(frozenset):
    """A dispatch key set."""

    has = frozenset.__contains__

    def __and__(self, other):
        return Keys(super().__and__(other))

    def raw_repr(self):
        return hash(self)

    def highestPriorityTypeId(self):
        (backend,) = self
        return f"DispatchKey.{backend}"


class Tensor:
    is_sparse, nbytes, dtype, device = False, 64, "torch.bfloat16", Device("cuda", 0)

    def untyped_storage(self):
        return SimpleNamespace(data_ptr=lambda: id(self))


def make_torch():
    class ProcessGroup:
        group_name = "0"
        unbox = staticmethod(lambda boxed: boxed)

        error = SUCCESS

        def _get_backend(self, device):
            assert device.type == "cuda"
            return SimpleNamespace(get_error=lambda: self.error)

        def _start_coalescing(self):
            pass

        def _end_coalescing(self, work):
            return work

    distributed = SimpleNamespace(
        ProcessGroup=ProcessGroup,
        Work=Work,
        group=SimpleNamespace(WORLD=ProcessGroup()),
        get_process_group_ranks=lambda group: [0, 1, 2, 3],
        get_backend=lambda group: "nccl",
    )
    dispatcher = SimpleNamespace(
        DispatchKey=SimpleNamespace(BackendSelect="BackendSelect", Meta="Meta", Python="Python"),
        _dispatch_keyset_full_after=lambda key: Keys({"CPU", "CUDA", "XPU", "Meta"}),
    )
    return SimpleNamespace(cuda=Cuda(), distributed=distributed, device=Device, _C=dispatcher)
