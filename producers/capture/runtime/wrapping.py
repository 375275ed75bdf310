"""Runs the capture's code around a function of torch. An error in ours turns tracing off."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from . import session

Before = Callable[[session.Session, Any], Any]
"""Is given the call's first argument, which for a method is its object."""
After = Callable[[session.Session, Any, Any, Any], None]
"""Is given what `before` returned, and the call's result and exception."""


def around(
    owner: Any, name: str, before: Before = lambda _, first: first, after: After = lambda *_: None
) -> None:
    setattr(owner, name, wrapped(getattr(owner, name), before, after))


def wrapped(real: Callable[..., Any], before: Before, after: After) -> Callable[..., Any]:
    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        now = session.active()
        if now is None:
            return real(*args, **kwargs)
        token = guarded(now, before, args[0] if args else None)
        try:
            result = real(*args, **kwargs)
        except BaseException as error:
            guarded(now, after, token, None, error)
            raise
        guarded(now, after, token, result, None)
        return result

    return wrapper


def guarded(now: session.Session, action: Callable[..., Any], *args: Any) -> Any:
    try:
        return action(now, *args)
    except Exception as error:
        now.trace.fail(error)
        return None
