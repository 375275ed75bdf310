"""The kernel's messages that tell of a fault, as their drivers word them."""

import re

from rankwatch.events import Effect, Fault
from rankwatch.hardware import OOM_KILL, pci_key
from rankwatch.producers.formats.base.bounded import keep
from rankwatch.xids import logged_xid_fault

WORDS = re.compile(r"NVRM|SXid|Killed process|mlx5|amdgpu|efa|rdmap")
"""Each message that is read has one of these."""

_PCI = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_PCI}[^)]{{0,40}}\): (?P<code>\d{{1,4}})\b(?P<rest>.*)")
_PID = re.compile(r"pid='?(\d{1,9})\b")
_NAMED = re.compile(rf"NVRM: GPU at (?:PCI:)?{_PCI}: (?P<uuid>GPU-[-0-9a-fA-F]{{36}})")
_GPU = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{_PCI}")
_SXID = re.compile(
    rf"nvidia-nvswitch\d+:? SXid \(PCI:{_PCI}\): (?P<code>\d{{1,6}}), (?P<how>Fatal|Non-fatal)"
)
_OOM = re.compile(
    r"(?:(?:Memory cgroup out|Out) of memory[^:]{0,40}: )?Killed process (\d{1,9})\b"
    r"(?:.{0,200}anon-rss:(\d{1,12})kB)?"
)
_AMD = re.compile(rf"amdgpu {_PCI}: (?P<rest>.*)")
_ADAPTER = re.compile(rf"(?:(?:mlx5_core|efa) {_PCI}|infiniband (?P<name>rdmap\w{{1,20}}|efa_\d+))")

_Row = tuple[str, str, Effect, str, str]
_CABLE, _REBOOT = "check its cable and its switch port", "reboot the node"
# fmt: off
_AMD_FAULTS: tuple[_Row, ...] = (
    (r"(?<!\d)[1-9]\d* (?:new )?uncorrectable hardware errors|uncorrectable hardware error ?\(",
        "ecc_uncorrectable", "stops", "had an uncorrectable error", "reset the GPU"),
    ("device lost from bus", "off_the_bus", "stops", "fell off the bus", _REBOOT),
    ("GPU reset begin", "amdgpu_reset", "stops", "was reset by its driver", "have the GPU checked"),
)
_ADAPTER_FAULTS: tuple[_Row, ...] = (
    ("device's health compromised",
        "adapter_failed", "stops", "has firmware that stopped answering", _REBOOT),
    (r"Wait for completion \(polling\) timeout|didn't send any completion for admin cmd",
        "adapter_failed", "stops", "has firmware that stopped answering", _REBOOT),
    (r"Fatal error \d+ detected", "adapter_failed", "stops", "had a fatal error", _REBOOT),
    ("Cable unplugged", "cable_unplugged", "stops", "lost its cable", _CABLE),
    (r"Port module event\[error\]", "cable_error", "stops", "has a cable error", _CABLE),
    (r": Link down$", "link_down", "stops", "went down", _CABLE),
)
# fmt: on
_FOLLOWING_LINES = 3


class Messages:
    """Of one host. Some messages complete earlier ones."""

    def __init__(self) -> None:
        self._uuids: dict[str | None, str] = {}
        self._last_gpu: tuple[str, int] | None = None
        """The GPU that a message began with, and how many lines may still finish it."""

    def fault_in(self, text: str, ts: int) -> Fault | None:
        fault = self._of_nvidia(text, ts) if text.startswith("NVRM") else _of_others(text, ts)
        if fault and fault.part == "gpu":
            fault.gpu_uuid = self._uuids.get(pci_key(fault.pci))
        return fault

    def _of_nvidia(self, text: str, ts: int) -> Fault | None:
        pci, left = self._last_gpu or ("", 0)
        self._last_gpu = (pci, left - 1) if left > 1 else None
        if xid := _XID.match(text):
            fault = logged_xid_fault(ts, int(xid["code"]), xid["rest"])
            pid = _PID.search(xid["rest"])
            fault.pci, fault.pid = xid["pci"], int(pid[1]) if pid else None
            return fault
        if named := _NAMED.match(text):
            keep(self._uuids, pci_key(named["pci"]), named["uuid"], 256)
        elif gpu := _GPU.match(text):
            pci = gpu["pci"]
            self._last_gpu = pci, _FOLLOWING_LINES
        if pci and "fallen off the bus" in text:
            self._last_gpu = None
            return Fault(ts, "off_the_bus", "gpu", "stops", "fell off the bus", _REBOOT, pci=pci)
        return None


def _of_others(text: str, ts: int) -> Fault | None:
    if sxid := _SXID.match(text):
        code, fatal = int(sxid["code"]), sxid["how"] == "Fatal"
        words = f"had {'a fatal' if fatal else 'an'} error (SXid {code})"
        effect: Effect = "stops" if fatal else "none"
        remedy = "reset all GPUs and NVSwitches of the node" if fatal else ""
        return Fault(ts, f"sxid-{code}", "switch", effect, words, remedy, pci=sxid["pci"])
    if oom := _OOM.match(text):
        held = f", when it held {int(oom[2]) / 2**20:,.1f} GiB" if oom[2] else ""
        words = f"was killed by the kernel for lack of memory{held}"
        return Fault(ts, OOM_KILL, "host", "program", words, pid=int(oom[1]))
    if (amd := _AMD.match(text)) and (row := _row_for(amd["rest"], _AMD_FAULTS)):
        return Fault(ts, row[1], "gpu", *row[2:], pci=amd["pci"])
    if (adapter := _ADAPTER.match(text)) and (row := _row_for(text, _ADAPTER_FAULTS)):
        return Fault(ts, row[1], "port", *row[2:], port=adapter["pci"] or adapter["name"])
    return None


def _row_for(text: str, rows: tuple[_Row, ...]) -> _Row | None:
    return next((row for row in rows if re.search(row[0], text[:1000])), None)
