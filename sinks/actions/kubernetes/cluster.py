"""Requests to the API server, through the official client, on threads of their own."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import orjson
from kubernetes.client.api_client import ApiClient
from kubernetes.client.configuration import Configuration
from kubernetes.config.incluster_config import load_incluster_config
from kubernetes.config.kube_config import load_kube_config

from rankwatch.errors import ServiceError, SettingsError
from rankwatch.security import RefusedError
from rankwatch.settings import Settings

Object = dict[str, Any]

MANAGER = "rankwatch"
TIMEOUT_S = 10

_THREADS = 4
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class ConflictError(ServiceError):
    """The object exists already, or is no longer the one that was read."""


class Right(NamedTuple):
    verb: str
    resource: str
    """With its subresource, as `nodes/status`."""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}"


def is_name(text: str) -> bool:
    return len(text) <= 253 and bool(_NAME.fullmatch(text))


def path(*parts: str) -> str:
    """Every URL is built here, so that no name from a trace can lead to another."""
    if not all(map(is_name, parts)):
        raise RefusedError("that is no name of a Kubernetes object")
    return "/".join(["/api/v1", *parts])


class Cluster:
    """Uses `act_kubeconfig`, or else the pod's service account, and never a default kubeconfig."""

    def __init__(self, settings: Settings) -> None:
        configuration = Configuration()
        try:
            if settings.act_kubeconfig:
                load_kube_config(  # type: ignore[no-untyped-call]
                    settings.act_kubeconfig, None, configuration, persist_config=False
                )
            else:
                load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        except Exception as error:  # Its text may quote a credential.
            raise SettingsError(
                f"cannot log in to Kubernetes ({type(error).__name__}): set the chart's `actions`, "
                "or RANKWATCH_ACT_KUBECONFIG to a valid kubeconfig"
            ) from None
        configuration.retries = 0  # The engine repeats calls.
        self._client = ApiClient(configuration)
        # A slow cluster must not use up the threads that the rest of the worker shares.
        self._threads = ThreadPoolExecutor(_THREADS, "kubernetes")

    async def get(self, where: str) -> Object | None:
        """None if there is no such object, as with the next two."""
        return await self._request("GET", where, None)

    async def create(self, where: str, body: Object) -> Object | None:
        return await self._request("POST", where, body)

    async def patch(self, where: str, seen: Object, body: Object) -> Object | None:
        """Raises ConflictError unless the object is still as `seen`."""
        version = {"resourceVersion": seen["metadata"]["resourceVersion"]}
        body = body | {"metadata": body.get("metadata", {}) | version}
        return await self._request("PATCH", where, body)

    async def allows(self, right: Right, namespace: str) -> bool:
        resource, _, part = right.resource.partition("/")
        asked = {"verb": right.verb, "resource": resource, "subresource": part}
        spec = {"resourceAttributes": asked | {"namespace": namespace}}
        review = await self.create(_REVIEWS, {"spec": spec})
        return bool(review and review["status"]["allowed"])

    async def _request(self, method: str, where: str, body: Object | None) -> Object | None:
        loop = asyncio.get_running_loop()
        try:
            status, data = await loop.run_in_executor(
                self._threads, self._send, method, where, body
            )
            if status < 300:
                return dict(orjson.loads(data))
        except Exception as error:
            raise ServiceError(
                f"Kubernetes does not answer ({type(error).__name__}): "
                "check that its API server can be reached from here"
            ) from None
        if status == 404:
            return None
        refusal = f"Kubernetes answers {method} {where} with HTTP {status}"
        if status == 409:
            raise ConflictError(f"{refusal}: try again")
        if status == 429:
            raise ServiceError(f"{refusal}: it is busy, or a disruption budget forbids it")
        if status == 408 or status >= 500:
            raise ServiceError(f"{refusal}: check its API server")
        raise RefusedError(f"{refusal}: `rankwatch doctor` checks the rights")

    def _send(self, method: str, where: str, body: Object | None) -> tuple[int, bytes]:
        # A plain merge patch would replace all of a node's conditions, `Ready` too.
        form = "strategic-merge-patch+json" if method == "PATCH" else "json"
        request = self._client.param_serialize(
            method,
            where,
            query_params=[("fieldManager", MANAGER)] if body else [],
            header_params={"Accept": "application/json", "Content-Type": f"application/{form}"},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self._client.call_api(*request, _request_timeout=TIMEOUT_S)
        return response.status, response.read()  # type: ignore[no-untyped-call]
