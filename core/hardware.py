"""Node facts: what a machine says of its own hardware, whichever jobs run on it."""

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
