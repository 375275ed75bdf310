"""Runs Kafka and Redis on free loopback ports until SIGTERM or Ctrl-C."""

import argparse
import signal
import sys
import time
from contextlib import ExitStack

from scripts.fetch import FetchError
from scripts.localservices import Kafka, Redis, ServiceError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/services",
        description=__doc__,
        epilog="Without a flag, containers are used where a local Docker engine answers.",
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--docker", action="store_true", help="use containers")
    how.add_argument("--native", action="store_true", help="use Kafka's jars and redis-server")
    serve = _serve_containers if parser.parse_args().docker else _serve_processes
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)
    try:
        with ExitStack() as stack:
            serve(stack)
    except KeyboardInterrupt:
        pass
    except (FetchError, ServiceError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 3
    return 0


def _interrupt(number: int, frame: object) -> None:
    # A second signal must not cut the clean-up short.
    for other in STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    raise KeyboardInterrupt


def _serve_processes(stack: ExitStack) -> None:
    redis = stack.enter_context(Redis())
    kafka = stack.enter_context(Kafka())
    _announce(kafka.address, redis.url)
    while True:
        for server in (kafka, redis):
            server.check()
        time.sleep(0.5)


def _serve_containers(stack: ExitStack) -> None:
    from scripts.localservices import containers

    _announce(containers.start_kafka(stack), containers.start_redis(stack))
    signal.pause()


def _announce(kafka_address: str, redis_url: str) -> None:
    print(f"RANKWATCH_KAFKA={kafka_address}\nRANKWATCH_REDIS={redis_url}", flush=True)
    print("Kafka and Redis are up. Ctrl-C stops them and deletes their data.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
