"""A scripted data-parallel job under the live join and detect stages, on simulated time."""

from rankwatch.batches import Batch, Chunk, Origin
from rankwatch.events import Begin, End, Exit, Group, Heartbeat, Meta
from rankwatch.rules import Rules
from rankwatch.streams.detect.judge import Judge
from rankwatch.streams.join.joiner import Joiner
from rankwatch.streams.join.sheets import merged
from rankwatch.units import SECOND
from rankwatch.windows import Pulse
from rankwatch.wire import BATCHES, WINDOWS

TICK = SECOND // 2


class ScriptedRank:
    def __init__(self, rank, world, now, proc, first_host):
        self.meta = Meta(
            now, 1, rank, proc=proc, world=world, host=f"host-{first_host + rank // 2}"
        )
        self.unsent = [Group(now, "world", [(0, world, 1)])]
        self.sent = self.ids = self.seq = 0
        self.last = now
        self.beating = True
        self.clock_ns = 0
        """How far its host's clock has been stepped."""
        self.open = []

    def write(self, event):
        self.last = event.ts
        event.ts += self.clock_ns
        self.unsent.append(event)

    def begin(self, now, cat, name, **keys):
        self.write(Begin(now, self.ids, cat, name, **keys))
        self.open.append(self.ids)
        self.ids += 1

    def end(self, now, **keys):
        self.write(End(now, self.open.pop(), **keys))


class Timeline:
    """Two ranks a host. A step is half a second of compute and half a second in an all_reduce."""

    def __init__(self, world=4, **rules):
        self.rules = Rules(**rules)
        self.now = 1_800_000_000 * SECOND
        self.joiner, self.judge = Joiner(), Judge(lambda job: self.rules)
        self.changes = []
        self.silent_hosts = set()
        self.kafka_up = True
        self.left_running = []
        """Ranks of earlier launches that live on."""
        self.node = None
        self.behind = False
        self.queued = {}
        """By host, the batches of a producer that cannot reach Kafka."""
        self.skew_ns = 0
        """How far the hosts' clocks are ahead of the workers'."""
        self.launches = 0
        self.launch(world)

    def launch(self, world=None, step=0, without=(), first_host=0):
        self.world = world or self.world
        self.launches += 1
        self.step = step
        self.ranks = {
            rank: ScriptedRank(rank, self.world, self.now, f"launch-{self.launches}", first_host)
            for rank in range(self.world)
            if rank not in without
        }

    @property
    def our_now(self):
        return self.now - self.skew_ns

    @property
    def processes(self):
        return [*self.left_running, *self.ranks.values()]

    def each(self, only=None, but=()):
        chosen = self.ranks if only is None else only
        return [self.ranks[rank] for rank in chosen if rank not in but]

    def enter(self, only=None, but=(), name="all_reduce", size=4096):
        for process in self.each(only, but):
            process.begin(self.now, "coll", name, group="world", seq=process.seq, bytes=size)
            process.seq += 1

    def begin(self, cat, name, only=None, **keys):
        for process in self.each(only):
            process.begin(self.now, cat, name, **keys)

    def end(self, only=None, but=(), **keys):
        for process in self.each(only, but):
            process.end(self.now, **keys)

    def steps(self, count):
        for _ in range(count):
            self.begin("step", "step", step=self.step)
            self.wait(0.5)
            self.enter()
            self.finish_step()

    def stall(self, *absent):
        """Begin a step in which all but `absent` enter the all_reduce."""
        self.begin("step", "step", step=self.step)
        self.wait(0.5)
        self.enter(but=absent)

    def finish_step(self):
        self.wait(0.5)
        self.end()
        self.end()
        self.step += 1

    def pause(self, rank, seconds, phase=None):
        """One step in which `rank` comes `seconds` late."""
        self.stall(rank)
        if phase:
            self.begin("phase", phase, [rank])
        self.wait(seconds)
        if phase:
            self.end([rank])
        self.enter([rank])
        self.finish_step()

    def freeze(self, *ranks):
        for process in self.each(ranks):
            process.beating = False

    def exit(self, only=None, but=(), code=0, signal=None):
        for process in self.each(only, but):
            process.write(Exit(self.now, code, signal))
            process.beating = False

    def goodbye(self, host):
        self.publish(host, goodbye=True)
        self.silent_hosts.add(host)

    def wait(self, seconds):
        for _ in range(round(seconds * SECOND / TICK)):
            self.now += TICK
            for process in self.processes:
                if process.beating:
                    process.write(Heartbeat(self.now))
            if self.kafka_up:
                for host in {p.meta.host for p in self.processes} - self.silent_hosts:
                    self.publish(host)
                for message in [*merged(self.joiner.flush(self.our_now, force=True)), Pulse([0])]:
                    self.judge.apply(WINDOWS.decode(WINDOWS.encode(message)), self.our_now)
            else:
                self.joiner.fall_behind(self.our_now)
            self.changes += self.judge.tick(self.our_now, caught_up=self.kafka_up)

    def take_over(self):
        """Another worker goes on from the snapshots."""
        self.joiner = Joiner(snapshot=self.joiner.snapshot())
        self.judge = Judge(lambda job: self.rules, self.judge.snapshot())

    @property
    def statuses(self):
        return {r.status.job: r.status for r in self.judge.reports(self.our_now, force=True)}

    @property
    def status(self):
        return self.statuses["job"]

    @property
    def verdicts(self):
        alarms = [i for i in self.status.incidents if i.severity != "info"]
        return [(i.kind, i.cause, i.culprits, i.outcome) for i in alarms]

    @property
    def announced(self):
        return [change.event for change in self.changes if change.announce]

    def publish(self, host, goodbye=False):
        origin = Origin(node=self.node or f"node-{host[5:]}")
        batch = Batch("job", host, origin=origin, goodbye=goodbye)
        for process in self.processes:
            if process.meta.host == host:
                events, process.unsent = process.unsent, []
                chunk = Chunk(process.meta, process.meta.process, process.sent, events)
                chunk.idle_ns, chunk.behind = self.now - process.last, self.behind
                process.sent += len(events)
                batch.chunks.append(chunk)
        queue = self.queued.get(host)
        if queue is not None:
            queue.append(batch)
        else:
            self.deliver(batch)

    def deliver(self, batch):
        for message in self.joiner.apply(BATCHES.decode(BATCHES.encode(batch)), self.our_now):
            self.judge.apply(message, self.our_now)


def running(world=4, **rules):
    """A job that is past its start-up."""
    job = Timeline(world, **rules)
    job.steps(12)
    return job
