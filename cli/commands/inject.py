"""`rankwatch inject`: adds the sidecar to a manifest, where no admission policy does."""

import re
import sys
from pathlib import Path

import click

from rankwatch import __version__
from rankwatch.cli.config import load
from rankwatch.cli.kubernetes import manifests
from rankwatch.cli.kubernetes.injection import LABEL, Sidecar, amount, has_room, inject, is_injected
from rankwatch.cli.kubernetes.manifests import Document, Pod
from rankwatch.cli.output import note, reader_may_leave
from rankwatch.errors import InputError, SettingsError
from rankwatch.settings import Settings

# With less the installer may be killed, which fails the pod. The chart's schema has the same floor.
_MIN_MEMORY = "64Mi"
_SIZE = re.compile(r"[1-9]\d{0,8}[MG]i?")
_CPU = re.compile(r"[1-9]\d*m|\d+(\.\d+)?")


@click.command(context_settings={"show_default": True})
@click.argument("file", default="-")
@click.option("--image", default=f"rankwatch-sidecar:{__version__}", help="The sidecar's image.")
@click.option(
    "--pull-policy", type=click.Choice(["IfNotPresent", "Always", "Never"]), default="IfNotPresent"
)
@click.option("--kafka", metavar="HOST:PORT,...", help="The brokers, as pods reach them.")
@click.option("--kafka-tls/--no-kafka-tls", default=None, help="Connect to Kafka over TLS.")
@click.option("--kafka-sasl", metavar="MECHANISM", help="PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.")
@click.option("--secret", metavar="NAME", help="A Secret with username, password and ca.crt.")
@click.option("--prefix", metavar="NAME", help="The prefix of the workers' topics.")
@click.option("--partitions", metavar="N", help="The partitions of a topic that is still missing.")
@click.option("--replication", metavar="N", help="The copies of a topic that is still missing.")
@click.option("--cpu", default="250m", help="The sidecar's request and limit.")
@click.option("--memory", default="256Mi", help="The sidecar's request and limit.")
@click.option("--volume-size", default="2Gi", help="The most that traces and logs may take.")
def command(
    file: str,
    image: str,
    pull_policy: str,
    secret: str | None,
    cpu: str,
    memory: str,
    volume_size: str,
    **flags: object,
) -> None:
    """Add the sidecar to the pods of a Kubernetes manifest, and print it.

    FILE is YAML or JSON, and standard input by default. If some pods have the label
    rankwatch.io/inject: "true", only those get the sidecar; else all without that label do,
    and gain it.

    For example: rankwatch inject job.yaml --kafka kafka.infra:9092 | kubectl apply -f -
    """
    if not _CPU.fullmatch(cpu):
        raise SettingsError(f"--cpu is {cpu!r}: give a quantity such as 200m or 1")
    if _bytes("--memory", memory) < amount(_MIN_MEMORY):
        raise SettingsError(
            f"--memory is {memory}, too little to start: give {_MIN_MEMORY} or more"
        )
    sidecar = Sidecar(
        image=image,
        pull_policy=pull_policy,
        cpu=cpu,
        memory=memory,
        volume_size=volume_size,
        volume_bytes=_bytes("--volume-size", volume_size),
        secret=secret,
        settings=_variables(load(**flags)),
    )
    if "RANKWATCH_KAFKA_SASL" in sidecar.settings and not secret:
        raise SettingsError("SASL needs credentials: name their Secret with --secret")
    source = "standard input" if file == "-" else file
    documents = manifests.parse(_read(file), source)
    for document, pod in _chosen(documents, source):
        where = f"{source}:{pod.line}"
        spec = manifests.detached(pod.holder[pod.key])
        try:
            if is_injected(spec):
                note(f"{where}: left as it is: it has the sidecar, or uses its name or folder")
                continue
            if not has_room(spec, sidecar):
                note(
                    f"{where}: left as it is: the pod's own `resources` leave no room; have it "
                    f"request {cpu} of CPU and {memory} more than all its containers"
                )
                continue
            for warning in inject(spec, pod.metadata("annotations"), sidecar, pod.for_ray):
                note(f"{where}: {warning}")
            # The chart's NetworkPolicy selects it. Its admission policy adds no second sidecar.
            if not pod.label(LABEL, "true"):
                note(f"{where}: no place for labels: give these pods {LABEL}=true another way")
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        document.replace(pod, spec)
    with reader_may_leave():
        sys.stdout.buffer.write("".join(document.text() for document in documents).encode())


def _chosen(documents: list[Document], source: str) -> list[tuple[Document, Pod]]:
    by_label: dict[str, list[tuple[Document, Pod]]] = {}
    for document in documents:
        for pod in document.pods:
            try:
                label = str(pod.metadata("labels").get(LABEL, "")).lower()
            except InputError as error:
                raise InputError(f"{source}:{pod.line}: {error}") from None
            by_label.setdefault(label, []).append((document, pod))
    if not by_label:
        raise InputError(
            f"{source} holds no pod or pod template: give the workload's manifest, "
            "or for a TrainJob its runtime's"
        )
    chosen = by_label.get("true") or by_label.get("", [])
    if not chosen:
        note(f"{source}: nothing was added, since every pod's label {LABEL} declines")
    return chosen


def _variables(settings: Settings) -> dict[str, str]:
    """Credentials stay out of the manifest: they come from the Secret."""
    if not settings.kafka:
        raise SettingsError("the sidecar needs brokers: give --kafka or set RANKWATCH_KAFKA")
    values = {
        "RANKWATCH_KAFKA": settings.kafka,
        "RANKWATCH_PREFIX": settings.prefix,
        "RANKWATCH_PARTITIONS": settings.partitions,
        "RANKWATCH_REPLICATION": settings.replication,
        "RANKWATCH_KAFKA_TLS": settings.kafka_tls and "true",
        "RANKWATCH_KAFKA_SASL": settings.kafka_sasl,
    }
    return {name: str(value) for name, value in values.items() if value}


def _bytes(flag: str, quantity: str) -> int:
    if not _SIZE.fullmatch(quantity):
        raise SettingsError(f"{flag} is {quantity!r}: give a size such as 512Mi or 2Gi")
    return int(amount(quantity))


def _read(file: str) -> bytes:
    if file == "-" and sys.stdin.isatty():
        raise InputError("no manifest: give a FILE, or pipe one in")
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as stream:
            return stream.read(manifests.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}; check the path") from None
