"""The kinds of `note` in which a job's log tells the detect stage how the job ended."""

LOG_SOURCE = "torch-log"

RAISED = "raised"
"""An error that ended the process. Its details are the line of code, the place in the log, how many
processes wrote it, and "first only" where the launcher would not have printed a second one."""
HOST = "host"
"""The host of the process, which launchers tell only after its first messages."""
SIZE = "size"
"""The job has at least this many ranks."""
SEAT = "seat"
"""The group in which the process timed out. Its details are its index and the size, or 0."""
MERGED = "merged"
"""Ray has left out the lines of some ranks."""
STOP = "stop"
"""Why the job was stopped from outside."""
TRANSFER = "transfer"
"""A network transfer of the host has failed for good."""
