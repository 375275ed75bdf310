"""Reads Kubernetes manifests, finds their pods, and writes them back with their comments."""

import copy
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from rankwatch.cli.kubernetes.injection import Node, mapping
from rankwatch.errors import InputError

MAX_BYTES = 16 * 2**20
# Aliases can make a small file stand for a huge one.
_MAX_NODES = 1_000_000
_DOCUMENT_START = re.compile(r"^(?=---(?:\s|$))", re.MULTILINE)
_PREAMBLE = re.compile(r"(?:---[ \t]*(?:#.*)?\n)?(?:[ \t]*(?:#.*)?\n)*")
_FIRST_LIST = re.compile(r"^( *)\w+:[ \t]*\n( *)- ", re.MULTILINE)
# These hold fragments of a pod that is defined elsewhere.
_NOT_PODS = {"status", "podTemplateOverrides", "podSpecOverrides", "runtimePatches"}
_RAY_GROUPS = {"headGroupSpec", "workerGroupSpecs"}
# Kubernetes reads YAML 1.1, where these and some words with digits first are not strings.
_AMBIGUOUS = re.compile(r"(?i)(y|n|yes|no|on|off|true|false|[-+.]?\d.*)")


@dataclass
class Pod:
    """A pod or a pod template: `holder[key]` is its spec."""

    holder: CommentedMap
    key: str
    line: int
    for_ray: bool
    """It is the template of a KubeRay head or worker group."""

    def metadata(self, key: str) -> Node:
        return mapping(mapping(self.holder, "metadata"), key) if self.key == "spec" else {}

    def label(self, name: str, value: str) -> bool:
        """False for a bare spec, which has no metadata beside it."""
        if self.key != "spec":
            return False
        if self.metadata("labels").get(name) != value:
            # A copy, since an anchor may share the labels with a selector.
            metadata = detached(mapping(self.holder, "metadata"))
            metadata["labels"] = mapping(metadata, "labels")
            metadata["labels"][name] = DoubleQuotedScalarString(value)
            if "metadata" in self.holder:
                self.holder["metadata"] = metadata
            else:
                self.holder.insert(0, "metadata", metadata)
        return True


class Document:
    """One YAML document. Until a pod in it is replaced, it is written back as it came."""

    def __init__(self, text: str, first_line: int, source: str) -> None:
        self._text, self._first_line = text, first_line
        self._where = f"{source}:{first_line}"
        self._changed = False
        self._visits = 0
        self._preamble = match[0] if (match := _PREAMBLE.match(text)) else ""
        self._first_line += self._preamble.count("\n")
        self._body = text[len(self._preamble) :]
        self._yaml = _styled_like(self._body)
        try:
            self._root = self._yaml.load(self._body)
            self.pods = list(self._find(self._root, set()))
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            line = self._first_line + (mark.line if mark else 0)
            # The parser goes on to quote values, which may be secrets.
            problem = (getattr(error, "problem", None) or "unreadable").split(" with value")[0]
            raise InputError(
                f"{source}:{line}: not valid YAML ({problem}): correct it, or render it first "
                "if it is a template"
            ) from None

    def replace(self, pod: Pod, spec: Node) -> None:
        _quote_ambiguous(spec)
        pod.holder[pod.key] = spec
        self._changed = True

    def text(self) -> str:
        if not self._changed:
            return self._text
        if self._body.lstrip().startswith("{"):
            options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS
            return self._preamble + orjson.dumps(_plain(self._root), float, options).decode()
        out = io.StringIO()
        self._yaml.explicit_start = self._body.startswith("---")
        self._yaml.dump(self._root, out)
        return self._preamble + out.getvalue()

    def _find(self, node: Any, seen: set[int], for_ray: bool = False) -> Iterator[Pod]:
        self._visits += 1
        if self._visits > _MAX_NODES:
            raise InputError(
                f"{self._where}: the document has over {_MAX_NODES:,} nodes, with its aliases "
                "spelled out: split it"
            )
        if isinstance(node, list):
            for item in node:
                yield from self._find(item, seen, for_ray)
        elif isinstance(node, CommentedMap):
            for key, value in node.items():
                if key in _NOT_PODS:
                    continue
                inner = list(self._find(value, seen, for_ray or key in _RAY_GROUPS))
                if not _is_pod_spec(value):
                    yield from inner
                elif id(node) not in seen:
                    seen.add(id(node))
                    yield Pod(node, key, self._first_line + node.lc.line, for_ray)


def parse(data: bytes, source: str) -> list[Document]:
    if len(data) > MAX_BYTES:
        raise InputError(f"{source} is over {MAX_BYTES >> 20} MiB: split it")
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8, UTF-16 or UTF-32: save it as UTF-8") from None
    documents, line = [], 1
    for part in _DOCUMENT_START.split(text):
        documents.append(Document(part, line, source))
        line += part.count("\n")
    return documents


def detached(node: Any) -> Any:
    """A copy with its comments that shares nothing, where an anchor may serve several pods."""
    twin: CommentedMap | CommentedSeq
    if isinstance(node, CommentedMap):
        twin = CommentedMap((key, detached(value)) for key, value in node.items())
    elif isinstance(node, CommentedSeq):
        twin = CommentedSeq(detached(item) for item in node)
    else:
        return node
    setattr(twin, node.ca.attrib, copy.deepcopy(node.ca))
    if node.fa.flow_style():
        twin.fa.set_flow_style()
    return twin


def _is_pod_spec(node: Any) -> bool:
    containers = node.get("containers") if isinstance(node, dict) else None
    return isinstance(containers, list) and any(isinstance(item, dict) for item in containers)


def _styled_like(text: str) -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    if (found := _FIRST_LIST.search(text)) and len(found[2]) > len(found[1]):
        yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _quote_ambiguous(node: Any) -> None:
    """Quotes added strings that YAML 1.1 would read as another type, and none of the user's."""
    if isinstance(node, list):
        for item in node:
            _quote_ambiguous(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if type(node) is dict and type(value) is str and _AMBIGUOUS.fullmatch(value):
                node[key] = DoubleQuotedScalarString(value)
            _quote_ambiguous(value)


def _plain(node: Any) -> Any:
    if isinstance(node, dict):
        return {str(key): _plain(value) for key, value in node.items()}
    return [_plain(item) for item in node] if isinstance(node, list) else node
