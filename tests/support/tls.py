"""Certificates from openssl, and a Kafka and a Redis that demand them and a password."""

import subprocess

from scripts import fetch
from scripts.localservices import Kafka, Redis, free_port

USER = "watcher"
PASSWORD = "right-s3cret"


class Authority:
    """`ca` has signed `cert`, which is for 127.0.0.1 alone and serves servers and clients."""

    def __init__(self, folder):
        self.folder = folder
        self.ca, self.cert, self.key = (str(folder / f"{n}.pem") for n in ("ca", "cert", "key"))
        # The system's configuration would add extensions of its own.
        (folder / "openssl.cnf").write_text("[req]\ndistinguished_name=dn\n[dn]\n")
        self._issue(
            f"-subj /CN={folder.name} -out ca.pem -keyout ca-key.pem",
            "basicConstraints=critical,CA:TRUE",
            "keyUsage=keyCertSign",
        )
        self._issue(
            "-subj /CN=service -out cert.pem -keyout key.pem -CA ca.pem -CAkey ca-key.pem",
            "subjectAltName=IP:127.0.0.1",
            "authorityKeyIdentifier=keyid",
        )

    def read(self, *names):
        return "".join((self.folder / f"{name}.pem").read_text() for name in names)

    def _issue(self, arguments, *extensions):
        words = "req -x509 -config openssl.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        command = [fetch.program("openssl"), *words.split(), *arguments.split()]
        for extension in ("subjectKeyIdentifier=hash", *extensions):
            command += ["-addext", extension]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)


def secure_kafka(authority):
    """SASL_SSL offers PLAIN and SCRAM-SHA-512, SASL_PLAINTEXT offers PLAIN and SCRAM-SHA-256, and
    SSL wants a client certificate."""
    keystore = authority.folder / "keystore.pem"
    keystore.write_text(authority.read("key", "cert"))
    package = "org.apache.kafka.common.security"
    plain = f'{package}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
    salted = f"{package}.scram.ScramLoginModule required;"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.ca,
        "listener.name.ssl.ssl.client.auth": "required",
    }
    users = []
    for listener, scram in (("sasl_ssl", "SCRAM-SHA-512"), ("sasl_plaintext", "SCRAM-SHA-256")):
        own = f"listener.name.{listener}"
        properties |= {
            f"{own}.sasl.enabled.mechanisms": f"PLAIN,{scram}",
            f"{own}.plain.sasl.jaas.config": plain,
            f"{own}.{scram.lower()}.sasl.jaas.config": salted,
        }
        users += ["--add-scram", f"{scram}=[name={USER},password={PASSWORD}]"]
    listeners = {protocol: free_port() for protocol in ("SASL_SSL", "SASL_PLAINTEXT", "SSL")}
    return Kafka(listeners=listeners, properties=properties, format_arguments=users)


def secure_redis(authority):
    """Its only port speaks TLS."""
    server = Redis()
    server.arguments = [
        *("--port", "0", "--tls-port", str(server.port), "--tls-auth-clients", "optional"),
        *("--tls-cert-file", authority.cert, "--tls-key-file", authority.key),
        *("--tls-ca-cert-file", authority.ca, "--requirepass", PASSWORD),
    ]
    return server
