"""One Apache Kafka node, broker and controller, from Kafka's own jars."""

import base64
import os
import shutil
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from scripts import fetch
from scripts.localservices.server import HOST, Server, ServiceError, free_port

VERSION = "4.3.1"
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.7.0:copy-dependencies"
SYSTEM_TRUST_STORES = ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts")

# Quick start and little CPU matter more here than peak throughput.
JVM_OPTIONS = (
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Xms128m",
    "-Xmx512m",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
)

SINGLE_NODE = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,"
    "SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": "1",
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "500",
    "log.cleaner.dedupe.buffer.size": str(4 << 20),
    "num.network.threads": "2",
    "num.io.threads": "2",
    "background.threads": "2",
}


class Kafka(Server):
    """`address` is a plaintext listener. The options are read at each start.

    `listeners` adds ports by protocol, as in `{"SASL_SSL": free_port()}`. `properties` override
    server.properties. `format_arguments` go to the storage formatter, as `--add-scram` must.
    """

    name = "kafka"
    ready_line = "Kafka Server started"

    def __init__(
        self,
        folder: Path | None = None,
        *,
        listeners: Mapping[str, int] | None = None,
        properties: Mapping[str, str] | None = None,
        format_arguments: Sequence[str] = (),
    ) -> None:
        super().__init__(folder)
        self.controller_port = free_port()
        self.listeners = {"PLAINTEXT": self.port, **(listeners or {})}
        self.properties = dict(properties or {})
        self.format_arguments = list(format_arguments)
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")

    @classmethod
    def cluster(cls, size: int) -> list["Kafka"]:
        """Nodes that form one cluster. Start them together, since each waits for a quorum."""
        nodes = [cls() for _ in range(size)]
        voters = [f"{n}@{HOST}:{node.controller_port}" for n, node in enumerate(nodes, 1)]
        for number, node in enumerate(nodes, 1):
            node.cluster_id = nodes[0].cluster_id
            node.properties = {
                "node.id": str(number),
                "controller.quorum.voters": ",".join(voters),
                "offsets.topic.replication.factor": str(size),
                "min.insync.replicas": str(size // 2 + 1),
            }
        return nodes

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def _prepare(self) -> list[str]:
        jars = fetch.cached(f"kafka-{VERSION}", fetch_jars)
        java = [fetch.java(), *JVM_OPTIONS, "-cp", f"{jars}/libs/*"]
        lines = (f"{key}={value}\n" for key, value in self._settings().items())
        (self.folder / "server.properties").write_text("".join(lines))
        if not (self.folder / "data" / "meta.properties").exists():
            self._format(java)
        return [*java, "kafka.Kafka", "server.properties"]

    def _settings(self) -> dict[str, str]:
        listeners = ",".join(f"{name}://{HOST}:{port}" for name, port in self.listeners.items())
        return {
            **SINGLE_NODE,
            "listeners": f"{listeners},CONTROLLER://{HOST}:{self.controller_port}",
            "advertised.listeners": listeners,
            "controller.quorum.voters": f"1@{HOST}:{self.controller_port}",
            "log.dirs": "data",
            **self.properties,
        }

    def _format(self, java: list[str]) -> None:
        command = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={self.cluster_id}"]
        command += ["-c", "server.properties", *self.format_arguments]
        with self.log_path.open("ab") as log:
            if subprocess.run(command, cwd=self.folder, stdout=log, stderr=log).returncode:
                raise ServiceError(f"kafka could not format its storage; see {self.log_path}")


def _maven_environment() -> dict[str, str]:
    java = fetch.java()
    env = {**os.environ, "JAVA_HOME": fetch.java_home(java)}
    # A fetched Java brings its own authorities, without those that this machine's owner added.
    stores = [store for store in SYSTEM_TRUST_STORES if os.path.exists(store)]
    if stores and Path(java).is_relative_to(fetch.cache_dir()):
        env["MAVEN_OPTS"] = f"-Djavax.net.ssl.trustStore={stores[0]} {env.get('MAVEN_OPTS', '')}"
    return env


def fetch_jars(folder: Path) -> None:
    env = _maven_environment()
    maven = fetch.program("mvn", conda="maven", apt="maven")
    folder.mkdir()
    pom = shutil.copy(Path(__file__).with_name("pom.xml"), folder)
    options = [f"-Dkafka.version={VERSION}", f"-DoutputDirectory={folder / 'libs'}"]
    fetch.run(folder.name, [maven, "-B", "-f", pom, *options, COPY_JARS], env)
