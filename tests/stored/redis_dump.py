"""Redis keys as JSON that any version of Redis can take back, on any day."""

import base64
import re

import orjson

_CLOCK_READING = re.compile(r"(?<![0-9a-f.])(\d{13})(\d{6}|\d{3}|)(?![0-9a-f])")
_NEAR_MS = 100 * 86_400_000


async def dump(client):
    keys = {}
    for key in sorted(await client.keys()):
        kind = (await client.type(key)).decode()
        value = _portable(await _read(client, key, kind))
        keys[key.decode()] = {"type": kind, "ttl_ms": await client.pttl(key), "value": value}
    document = {"at_ms": await _now_ms(client), "keys": keys}
    return orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


async def restore(client, data):
    """As if the dump had just been taken: times near its own move on to the present."""
    then_ms, now_ms = orjson.loads(data)["at_ms"], await _now_ms(client)

    def moved(match):
        age_ms = then_ms - int(match[1])
        return f"{now_ms - age_ms}{match[2]}" if abs(age_ms) < _NEAR_MS else match[0]

    for key, item in orjson.loads(_CLOCK_READING.sub(moved, data.decode()))["keys"].items():
        await _write(client, key, item["type"], _original(item["value"]))
        if item["ttl_ms"] > 0:
            await client.pexpire(key, item["ttl_ms"])


async def _now_ms(client):
    seconds, micros = await client.time()
    return seconds * 1000 + micros // 1000


async def _read(client, key, kind):
    match kind:
        case "string":
            return await client.get(key)
        case "list":
            return await client.lrange(key, 0, -1)
        case "hash":
            return await client.hgetall(key)
        case "zset":
            return dict(await client.zrange(key, 0, -1, withscores=True))
        case "stream":
            return dict(await client.xrange(key))
    raise ValueError(f"{key} is a {kind}: teach the dump that type")


async def _write(client, key, kind, value):
    match kind:
        case "string":
            await client.set(key, value)
        case "list":
            await client.rpush(key, *value)
        case "hash":
            await client.hset(key, mapping=value)
        case "zset":
            await client.zadd(key, value)
        case "stream":
            for entry, fields in value.items():
                await client.xadd(key, fields, id=entry)


def _portable(value):
    if isinstance(value, dict):
        return {key.decode(): _portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_portable(item) for item in value]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _original(value):
    if isinstance(value, list):
        return [_original(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"base64"}:
        return base64.b64decode(value["base64"])
    return {key: _original(item) for key, item in value.items()}
