"""Node facts: what a machine says of its own hardware, whichever jobs run on it."""

import re

KERNEL_LOG, GPU_HEALTH, PORTS = "kernel-log", "gpu-health", "ports"
NODE_SOURCES = frozenset({KERNEL_LOG, GPU_HEALTH, PORTS})
"""A chunk from one of these is about its host, and belongs to no job, whatever its batch says."""
NO_JOB = "(node)"
"""The job of a batch that holds only such chunks."""

# The gauges of `GPU_HEALTH`. Their `device` is the GPU's UUID, or else its PCI address.
CLOCK_MHZ = "clock_mhz"
HEAT_C = "heat_c"
THROTTLED_BY_HEAT = "throttled_by_heat"
THROTTLED_BY_HARDWARE = "throttled_by_hardware"
"""By a power brake, or a slowdown that the board itself has ordered. Both gauges are 0 or 1."""

OOM_KILL, RECOVERY = "oom_kill", "xid-154"
WEAR = frozenset({"xid-63", "xid-92", "ecc_corrected"})
"""Faults that explain nothing, and are still worth a record."""

_PCI = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.[0-7])?")
_UUID = re.compile(r"[0-9a-f]{8}[-0-9a-f]{8,}")


def pci_key(text: str | None) -> str | None:
    """Equal for all spellings of an address, and None for anything else."""
    parts = _PCI.fullmatch((text or "").strip().lower().removeprefix("pci:"))
    return (
        "{:04x}:{:02x}:{:02x}".format(*(int(n, 16) for n in parts.groups("0"))) if parts else None
    )


def uuid_key(text: str | None) -> str | None:
    """The same for a GPU's UUID."""
    bare = (text or "").strip().lower().removeprefix("gpu-")
    return bare.replace("-", "") if _UUID.fullmatch(bare) else None


def host_key(host: str) -> str:
    """A host's name without its domain. An address stays whole."""
    short = host.lower().partition(".")[0]
    return host if short.isdecimal() else short


def same_host(one: str, other: str) -> bool:
    """NCCL, Slurm and syslog leave out the domain that the capture writes."""
    short, long = sorted((one.lower(), other.lower()), key=len)
    return long == short or long.startswith(f"{short}.")
