import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from lab.processes import wait_until
from scripts.localservices import Kafka, Redis, ServiceError

SERVICES = Path(__file__).parents[2] / "scripts" / "services"


def listens(url):
    address = urlsplit(url)
    with socket.socket() as client:
        return client.connect_ex((address.hostname, address.port)) == 0


def test_script_announces_both_servers_and_stops_them_on_sigterm(spawn, tmp_path):
    process = spawn("--native", program=[SERVICES], env={"TMPDIR": tmp_path}, cwd=tmp_path)
    wait_until(lambda: process.out.count("\n") >= 2 or process.poll(), 600, "both addresses")
    settings = dict(line.split("=") for line in process.out.splitlines())
    assert list(settings) == ["RANKWATCH_KAFKA", "RANKWATCH_REDIS"]

    with redis.from_url(settings["RANKWATCH_REDIS"]) as client:
        assert client.ping()
    with KafkaAdminClient(bootstrap_servers=settings["RANKWATCH_KAFKA"]) as admin:
        assert admin.list_topics() == []

    assert process.stop() == 0
    assert not listens("//" + settings["RANKWATCH_KAFKA"])
    assert not listens(settings["RANKWATCH_REDIS"])
    assert not list(tmp_path.glob("rankwatch-*"))


def test_kafka_keeps_its_port_and_data_across_a_crash():
    with Kafka(properties={"auto.create.topics.enable": "true"}) as server:
        producer = KafkaProducer(bootstrap_servers=server.address)
        producer.send("kept", b"value").get(60)
        producer.close()
        server.kill()
        assert not listens("//" + server.address)

        server.start()
        consumer = KafkaConsumer(bootstrap_servers=server.address, auto_offset_reset="earliest")
        consumer.assign([TopicPartition("kept", 0)])
        (records,) = wait_until(lambda: consumer.poll(500), what="the record").values()
        consumer.close()
        assert [record.value for record in records] == [b"value"]


@pytest.mark.parametrize("end", [Redis.stop, Redis.kill])
def test_redis_keeps_its_port_and_data_across_a_restart(end):
    with Redis() as server, redis.from_url(server.url) as client:
        client.set("kept", "value")
        end(server)
        assert not listens(server.url)
        server.start()
        assert client.get("kept") == b"value"


def test_failed_start_points_at_the_log(tmp_path):
    server = Redis(tmp_path, arguments=["--no-such-option", "1"])
    with pytest.raises(ServiceError, match=r"redis\.log"):
        server.start()
    assert "no-such-option" in server.log_path.read_text()
