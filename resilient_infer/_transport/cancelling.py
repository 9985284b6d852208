"""Ends a task that may be inside httpx."""

from __future__ import annotations

import asyncio
from typing import Any


def insist_on_cancel(task: asyncio.Future[Any], again_after: float) -> None:
    """anyio, beneath httpx, swallows a cancel that coincides with one of its own as it connects."""
    if task.cancel():
        timer = task.get_loop().call_later(again_after, insist_on_cancel, task, again_after)
        task.add_done_callback(lambda _: timer.cancel())
