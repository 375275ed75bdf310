"""Signatures on the events topic, by which a job belongs to the namespace that publishes it.

The workers hold one secret, and each namespace a key that is derived from it. A signature follows
its frame, where a worker that checks none passes over it:

    frame | namespace | HMAC-SHA256 of both, 16 bytes | length of the namespace | "RWS1"
"""

import hashlib
import hmac
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from rankwatch.batches import Batch
from rankwatch.errors import FormatError, SettingsError
from rankwatch.settings import Settings

ANY_NAMESPACE = "*"
"""Its key signs for all, as a producer that follows a whole node must."""

_MARK = b"RWS1"
_MAC_BYTES = 16
_LEAST_SECRET_CHARS = 16
_NAMESPACE = r"\*|[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_KEY = re.compile(rf"({_NAMESPACE}):([0-9a-f]{{64}})")


@dataclass(frozen=True, slots=True)
class Key:
    namespace: str
    material: bytes = field(repr=False)

    @classmethod
    def derive(cls, secret: str, namespace: str) -> "Key":
        if not re.fullmatch(_NAMESPACE, namespace):
            raise SettingsError(f"{namespace!r} is not the name of a Kubernetes namespace")
        label = f"rankwatch namespace {namespace}".encode()
        return cls(namespace, hmac.digest(_checked(secret), label, hashlib.sha256))

    @classmethod
    def of_producer(cls, settings: Settings) -> "Key | None":
        if text := (settings.signing_key or "").strip():
            if not (parts := _KEY.fullmatch(text)):
                raise SettingsError(
                    "RANKWATCH_SIGNING_KEY is no key: make one with `rankwatch key`"
                )
            key = cls(parts[1], bytes.fromhex(parts[2]))
            key._check_claims(settings)
            return key
        secret = settings.signing_secret
        return cls.derive(secret, ANY_NAMESPACE) if secret else None

    def _check_claims(self, settings: Settings) -> None:
        """The workers would set all of its messages aside, and the producer would never hear."""
        owner, slash, _ = (settings.job or "").partition("/")
        claims = {"the job's name": owner if slash else None}
        if re.fullmatch(_NAMESPACE, namespace := (settings.namespace or "").strip()):
            claims["RANKWATCH_NAMESPACE"] = namespace
        for source, claimed in claims.items():
            if claimed is not None and self.namespace not in (claimed, ANY_NAMESPACE):
                raise SettingsError(
                    f"RANKWATCH_SIGNING_KEY signs for the namespace {self.namespace}, but {source} "
                    f"gives {claimed!r}: change that, or use that namespace's key"
                )

    def text(self) -> str:
        """As the setting `signing_key` takes it."""
        return f"{self.namespace}:{self.material.hex()}"

    def sign(self, frame: bytes) -> bytes:
        signed = frame + self.namespace.encode()
        mac = hmac.digest(self.material, signed, hashlib.sha256)[:_MAC_BYTES]
        return signed + mac + bytes([len(self.namespace)]) + _MARK


class Verifier:
    """A worker's check of what producers publish. Without a secret it takes everything."""

    def __init__(self, settings: Settings) -> None:
        self._secret = settings.signing_secret
        self._allow_unsigned = settings.allow_unsigned
        if self._secret:
            _checked(self._secret)

    def signer(self, message: bytes) -> str | None:
        """The namespace that signed it, or None if it needs none. Raises FormatError."""
        if not self._secret:
            return ANY_NAMESPACE
        if not message.endswith(_MARK) or len(message) <= len(_MARK):
            if self._allow_unsigned:
                return None
            raise FormatError("it is not signed: give its producer a key from `rankwatch key`")
        end = len(message) - len(_MARK) - 1 - _MAC_BYTES
        start = max(end - message[-len(_MARK) - 1], 0)
        namespace = message[start:end].decode("latin-1")
        if re.fullmatch(_NAMESPACE, namespace):
            expected = Key.derive(self._secret, namespace).sign(message[:start])
            if hmac.compare_digest(expected, message):
                return namespace
        raise FormatError("its signature is wrong: its producer's key is not from this secret")


def owned_by(batch: Batch, namespace: str) -> Batch:
    """The batch as a job of that namespace. Raises FormatError if it claims another."""
    if namespace == ANY_NAMESPACE:
        return batch
    claimed = batch.job.partition("/")[0] if "/" in batch.job else namespace
    if {claimed, batch.origin.namespace or namespace} != {namespace}:
        raise FormatError(f"namespace {namespace} has signed for a job of another")
    job = batch.job if "/" in batch.job else f"{namespace}/{batch.job}"
    return replace(batch, job=job, origin=replace(batch.origin, namespace=namespace))


def _checked(secret: str) -> bytes:
    if len(secret.strip()) < _LEAST_SECRET_CHARS:
        raise SettingsError(
            f"RANKWATCH_SIGNING_SECRET is too short: give it {_LEAST_SECRET_CHARS} random "
            "characters or more"
        )
    return secret.strip().encode(errors="surrogateescape")
