"""Kafka and Redis from their official images, through testcontainers."""

from contextlib import ExitStack

from docker.errors import DockerException
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

from scripts.localservices.broker import SINGLE_NODE, VERSION, Kafka
from scripts.localservices.server import HOST, START_TIMEOUT_S, ServiceError, free_port
from scripts.localservices.store import Redis

KAFKA_IMAGE = f"apache/kafka:{VERSION}"
REDIS_IMAGE = "redis:7.4"


def start_kafka(stack: ExitStack) -> str:
    port = free_port()
    settings = {
        **SINGLE_NODE,
        "listeners": f"PLAINTEXT://:{port},CONTROLLER://localhost:9093",
        "advertised.listeners": f"PLAINTEXT://{HOST}:{port}",
        "controller.quorum.voters": "1@localhost:9093",
    }
    env = {f"KAFKA_{key.upper().replace('.', '_')}": value for key, value in settings.items()}
    _start(stack, KAFKA_IMAGE, {port: port}, Kafka.ready_line, env)
    return f"{HOST}:{port}"


def start_redis(stack: ExitStack) -> str:
    port = free_port()
    _start(stack, REDIS_IMAGE, {6379: port}, Redis.ready_line, {})
    return f"redis://{HOST}:{port}/0"


def _start(
    stack: ExitStack, image: str, ports: dict[int, int], ready_line: str, env: dict[str, str]
) -> None:
    try:
        container = DockerContainer(image, env=env)
        for inner, outer in ports.items():
            # with_bind_ports takes no address, and would publish on every interface.
            container.ports[str(inner)] = (HOST, outer)
        container.waiting_for(
            LogMessageWaitStrategy(ready_line).with_startup_timeout(START_TIMEOUT_S)
        )
        stack.callback(container.stop)
        container.start()
    except (DockerException, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ServiceError(f"{image} did not start ({reason}); try --native") from error
