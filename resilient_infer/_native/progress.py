"""How `map` tells of its progress."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

# Gives the function to call for each result.
Progress: TypeAlias = contextlib.AbstractContextManager[Callable[[], object]]


@contextlib.contextmanager
def reporting(
    how: Callable[[int], object] | bool | None, model: str, total: int | None
) -> Iterator[Callable[[], object]]:
    if how is True:
        from tqdm.auto import tqdm  # here, since it looks for a notebook as it is imported

        # The rate is the mean of the whole job, since a batcher's answers come in bursts.
        with tqdm(total=total, desc=model, unit=" requests", smoothing=0, miniters=1) as bar:
            yield bar.update
    else:
        counts = itertools.count(1)
        yield (lambda: how(next(counts))) if callable(how) else (lambda: None)
