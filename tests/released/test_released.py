"""A program written against a release keeps working: its names are still here, and take the same arguments."""

import ast
from pathlib import Path
from typing import NamedTuple

import pytest

from .surface import describe

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


class Arguments(NamedTuple):
    positions: list
    keywords: set
    defaults: dict  # None for a required argument
    takes_any_positions: bool
    takes_any_keywords: bool


def read_arguments(description):
    found = ast.parse(description.replace("def(", "def function(", 1) + ": pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    pairs = zip([*positional, *found.kwonlyargs], defaults, strict=True)
    return Arguments(
        [each.arg for each in positional],
        {each.arg for each in [*found.args, *found.kwonlyargs]},
        {each.arg: default and ast.unparse(default) for each, default in pairs},
        bool(found.vararg),
        bool(found.kwarg),
    )


def keeps_calls_working(old, new):
    def keeps_default(name):
        was, now = old.defaults.get(name), new.defaults[name]
        if was is None:
            return name in old.defaults or now is not None
        return now == was or (was == "..." and now is not None)

    return (
        new.positions[: None if old.takes_any_positions else len(old.positions)] == old.positions
        and new.keywords >= old.keywords
        and all(map(keeps_default, new.defaults))
        and new.takes_any_positions >= old.takes_any_positions
        and new.takes_any_keywords >= old.takes_any_keywords
    )


def is_compatible(old, new):
    kind = old.partition("(")[0]
    if kind in ("def", "async def") and new.startswith(f"{kind}("):
        return keeps_calls_working(read_arguments(old), read_arguments(new))
    return new == old


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_broken(release):
    released = dict(line.split(": ", 1) for line in release.read_text().splitlines())
    assert "resilient_infer.Client.infer" in released
    present = describe(inherited=True)
    broken = [
        f"{path}\n  was {old}\n  is  {new}"
        for path, old in released.items()
        if not is_compatible(old, new := present.get(path, "gone"))
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "is_allowed"),
    [
        ("def(a, b=1, *, c=None)", True),
        ("def(a, b=1, *, d=2, c=None)", True),
        ("def(a, b=1, c=None, d=2, **more)", True),
        ("def(a=0, b=1, *, c=None)", True),
        ("def(a, b=2, *, c=None)", False),
        ("def(a, b, *, c=None)", False),
        ("def(a, d=2, b=1, *, c=None)", False),
        ("def(a, *, b=1, c=None)", False),
        ("def(a, /, b=1, *, c=None)", False),
        ("def(x, b=1, *, c=None)", False),
        ("def(a, b=1)", False),
        ("def(a, b=1, *, c=None, d)", False),
        ("async def(a, b=1, *, c=None)", False),
        ("attribute", False),
        ("gone", False),
    ],
)
def test_what_counts_as_a_break(new, is_allowed):
    assert is_compatible("def(a, b=1, *, c=None)", new) == is_allowed
