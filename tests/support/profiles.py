"""Small profiler outputs and dumps."""

import orjson

from rankwatch.events import Begin, End
from tests.support.records import EPOCH

MS = 10**6


def begins(events, *categories):
    found = [event for event in events if isinstance(event, Begin)]
    return [event for event in found if event.cat in categories or not categories]


def lengths(events, category):
    ends = {event.id: event.ts for event in events if isinstance(event, End)}
    return [ends[begin.id] - begin.ts for begin in begins(events, category)]


def saved_forms(document):
    """A JSON document, as editors and shells save it."""
    compact, pretty = orjson.dumps(document), orjson.dumps(document, option=orjson.OPT_INDENT_2)
    return {
        "one line": compact,
        "pretty, CRLF": b"\r\n" + pretty.replace(b"\n", b"\r\n"),
        "sorted": orjson.dumps(document, option=orjson.OPT_SORT_KEYS),
        "bom": b"\xef\xbb\xbf" + compact,
        "utf-16": pretty.decode().encode("utf-16"),
    }


def entry(number, name="nccl:all_reduce", done=True, group=("0", "default_pg"), **keys):
    """One call in a Flight Recorder dump."""
    return {
        "pg_id": int(group[0]),
        "process_group": group,
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "profiling_name": name,
        "time_created_ns": EPOCH + number * MS,
        "input_sizes": [[4, 8]],
        "input_dtypes": ["Float"],
        "state": "completed" if done and name.startswith("nccl") else "scheduled",
        "retired": done,
        "is_p2p": "send" in name or "recv" in name,
        **keys,
    }


def dump(entries, groups=None, **keys):
    groups = groups or {"0": ("default_pg", [0, 1, 2, 3])}
    config = {name: {"desc": desc, "ranks": str(ranks)} for name, (desc, ranks) in groups.items()}
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries, **keys}
