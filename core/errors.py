"""Errors that reach the user as one line, which names the cause and the remedy."""


class RankwatchError(Exception):
    """Bad usage or unusable input."""

    exit_code = 2


class InputError(RankwatchError):
    """A file, or a set of paths, holds nothing that rankwatch can read."""


class SettingsError(RankwatchError):
    """A flag, variable or settings file is wrong."""


class FormatError(RankwatchError):
    """A stored message or snapshot is damaged, too large, or from a newer release."""


class TooNewError(FormatError):
    """A newer release stored it. It is not damaged, and must not be overwritten."""


class ServiceError(RankwatchError):
    """Kafka or Redis is unreachable, or refuses us."""

    exit_code = 3
