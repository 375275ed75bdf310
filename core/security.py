"""TLS and credentials, the same for every client of Kafka and Redis."""

import ssl
from typing import Any, NoReturn

from rankwatch.errors import ServiceError, SettingsError
from rankwatch.settings import Settings
from rankwatch.text import printable

_WRONG_NAME = (62, 64)  # OpenSSL's codes for another host name, and another IP address.
_OUT_OF_DATE = (9, 10)


class RefusedError(ServiceError):
    """Our credentials, or the service's certificate, are not accepted. Waiting will not help."""


def tls_context(ca: str | None, variable: str) -> ssl.SSLContext:
    """Verifies chain and host name. `ca`, a path or PEM text, replaces the system's authorities."""
    is_text = ca is not None and "-----BEGIN" in ca
    try:
        if ca and is_text:
            # OpenSSL wants ASCII, and bundles have names in their comments.
            return ssl.create_default_context(cadata=ca.encode("ascii", "ignore").decode())
        return ssl.create_default_context(cafile=ca or None)
    except (OSError, ValueError) as error:
        # The value is not quoted, since it may be a key that was given by mistake.
        raise SettingsError(
            f"cannot use the {'text' if is_text else 'file'} in {variable} ({_why(error)}): "
            "give the path of a PEM file with the authority's certificate, or its text"
        ) from None


def present_certificate(
    context: ssl.SSLContext, cert_file: str | None, key_file: str | None, origin: str
) -> None:
    """Makes `context` show a client certificate, if one is given. `origin` names the settings."""
    try:
        if cert_file or key_file:
            context.load_cert_chain(cert_file or "", key_file or None, _no_passphrase)
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"cannot use the client certificate in {origin} ({_why(error)}): "
            "give the PEM files of a certificate and of its unencrypted key"
        ) from None


def kafka_security(settings: Settings) -> dict[str, Any]:
    """Options that kafka-python and aiokafka both take. Reads the certificates anew."""
    _check_kafka(settings)
    transport = "SSL" if settings.kafka_tls else "PLAINTEXT"
    options: dict[str, Any] = {"security_protocol": transport}
    if settings.kafka_tls:
        context = options["ssl_context"] = tls_context(settings.kafka_ca, "RANKWATCH_KAFKA_CA")
        origin = "RANKWATCH_KAFKA_CERT_FILE and RANKWATCH_KAFKA_KEY_FILE"
        present_certificate(context, settings.kafka_cert_file, settings.kafka_key_file, origin)
    if settings.kafka_sasl:
        options["security_protocol"] = f"SASL_{transport}"
        options["sasl_mechanism"] = settings.kafka_sasl
        options["sasl_plain_username"] = credential(settings.kafka_username)
        options["sasl_plain_password"] = credential(settings.kafka_password)
    return options


def credential(value: str | None) -> str:
    """A Secret that was made from a file, or with `echo`, ends in a newline."""
    return (value or "").rstrip("\r\n")


def tls_cause(error: BaseException | None) -> ssl.SSLError | None:
    """The TLS error that a client has wrapped in its own, if any."""
    while error is not None and not isinstance(error, ssl.SSLError):
        wrapped = (each for each in error.args if isinstance(each, BaseException))
        error = next(wrapped, error.__cause__ or error.__context__)
    return error


def distrust(service: str, error: BaseException, variable: str) -> RefusedError | None:
    """What to tell the user if `error` came of a certificate that we do not accept."""
    cause = tls_cause(error)
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return None
    if cause.verify_code in _WRONG_NAME:
        remedy = "reach it by a name that its certificate lists"
    elif cause.verify_code in _OUT_OF_DATE:
        remedy = "renew it, or set this machine's clock"
    else:
        remedy = f"set {variable} to the authority that signed it"
    why = printable(cause.verify_message).rstrip(".")
    return RefusedError(f"the certificate of {service} is not trusted ({why}): {remedy}")


def _check_kafka(settings: Settings) -> None:
    """Half a configuration must not fall back to an open connection without a word."""
    for key in ("kafka_ca", "kafka_cert_file", "kafka_key_file"):
        if getattr(settings, key) and not settings.kafka_tls:
            raise SettingsError(
                f"RANKWATCH_{key.upper()} is set, but TLS is off: set RANKWATCH_KAFKA_TLS=true"
            )
    for key in ("kafka_username", "kafka_password"):
        name, given = f"RANKWATCH_{key.upper()}", credential(getattr(settings, key))
        if settings.kafka_sasl and not given:
            raise SettingsError(f"{settings.kafka_sasl} needs a user and a password: set {name}")
        if given and not settings.kafka_sasl:
            raise SettingsError(
                f"{name} is set, but SASL is off: "
                "set RANKWATCH_KAFKA_SASL to PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"
            )


def _no_passphrase() -> NoReturn:
    raise ValueError  # OpenSSL would ask on the terminal.


def _why(error: Exception) -> str:
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
        return str(error.strerror)
    return "not valid"
