"""Learns why Kafka does not let us in. Its clients only try again, and then report a timeout."""

from typing import Any

from kafka import errors
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from rankwatch.security import RefusedError, distrust, tls_cause

_PATIENCE_MS = 3000


class _Manager(KafkaConnectionManager):  # type: ignore[misc]
    """A broker refuses and hangs up at once, and kafka-python drops what it reads with the end."""

    async def _build_transport(self, node: Any, timeout_at: float | None = None) -> Any:
        transport = await super()._build_transport(node, timeout_at)
        receive = transport._sock_recv

        def last_words_first() -> tuple[bytes, Exception | None]:
            data, error = receive()
            return data, None if data else error  # The next read meets the end again.

        transport._sock_recv = last_words_first
        return transport


def check_login(options: dict[str, Any]) -> None:
    """Raises RefusedError if a broker refuses and none accepts. An absent one is no refusal."""
    if options["security_protocol"] == "PLAINTEXT":
        return
    net = NetworkSelector()
    manager = _Manager(net, **options)
    try:
        refused = net.run(_first_refusal, manager, options.get("sasl_mechanism"))
    finally:
        manager.close()
        net.close()
    if refused:
        raise refused


def refusal(where: str, error: Exception, mechanism: str | None) -> RefusedError | None:
    """The broker's own words are left out, since they may quote the credentials."""
    kafka = f"Kafka at {where}"
    if isinstance(error, errors.SaslAuthenticationFailedError):
        return RefusedError(
            f"{kafka} refuses the user or password ({mechanism}): "
            "check RANKWATCH_KAFKA_USERNAME and RANKWATCH_KAFKA_PASSWORD"
        )
    if isinstance(error, errors.UnsupportedSaslMechanismError | errors.IllegalSaslStateError):
        return RefusedError(
            f"{kafka} does not offer {mechanism}: "
            "check RANKWATCH_KAFKA_SASL, and the port in RANKWATCH_KAFKA"
        )
    alert = getattr(tls_cause(error), "reason", None) or ""
    if "ALERT" in alert and ("CERTIFICATE" in alert or "UNKNOWN_CA" in alert):
        return RefusedError(
            f"{kafka} wants a client certificate that it trusts ({alert}): "
            "check RANKWATCH_KAFKA_CERT_FILE and RANKWATCH_KAFKA_KEY_FILE"
        )
    return distrust(kafka, error, "RANKWATCH_KAFKA_CA")


async def _first_refusal(manager: Any, mechanism: str | None) -> RefusedError | None:
    """Runs on kafka-python's own event loop. All brokers are dialled at once."""
    brokers = manager.cluster.bootstrap_brokers()
    attempts = [
        manager.get_connection(each.node_id, _PATIENCE_MS, refresh_metadata_on_err=False)
        for each in brokers
    ]
    refused = None
    for broker, attempt in zip(brokers, attempts, strict=True):
        try:
            await manager.wait_for(attempt.init_future, _PATIENCE_MS)
        except Exception as error:  # Sockets, TLS and the SASL mechanisms each have their own.
            refused = refused or refusal(f"{broker.host}:{broker.port}", error, mechanism)
        else:
            return None
    return refused
