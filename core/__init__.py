"""rankwatch names the rank that hangs or slows a distributed training job.

Importing this package needs only the standard library.
"""

__version__ = "0.1.0"
