"""Checks the key or the secret with which messages are signed."""

from collections.abc import Iterator

from rankwatch.cli.checks.finding import Finding, failure
from rankwatch.errors import SettingsError
from rankwatch.settings import Settings
from rankwatch.signing import ANY_NAMESPACE, Key, Verifier


def look(settings: Settings) -> Iterator[Finding]:
    """Says nothing where signing is off."""
    try:
        Verifier(settings)
        key = Key.of_producer(settings)
    except SettingsError as error:
        yield failure("signing", error)
        return
    if settings.signing_secret and settings.allow_unsigned:
        detail = "unsigned messages are taken, so a producer can publish for any job"
        fix = "turn allow_unsigned off once the workers' counter `unsigned` stands still"
        yield Finding("signing", "warning", detail, fix)
    elif key:
        whom = "every namespace" if key.namespace == ANY_NAMESPACE else key.namespace
        yield Finding("signing", "ok", f"a key for {whom}")
