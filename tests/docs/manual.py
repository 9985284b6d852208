"""Finds the manual's blocks of Python, and runs one with its targets replaced by servers on loopback."""

import ast
import asyncio
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np

import resilient_infer
from resilient_infer.discovery._target import parse_url

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^(?:<!-- ([^\n]*) -->\n)? *```(\w*)[^\n]*\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
PYTHON = ("python", "py", "diff")
TAKES_A_TARGET = re.compile(r"(Client|Transport|OpenAI|Failover)$")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    marker: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def code(self):
        """Of a diff, the program after the change."""
        if self.language != "diff":
            return self.text
        return "\n".join(line[2:] for line in self.text.splitlines() if not line.startswith("-"))


def _blocks_in(page):
    text = page.read_text()
    for match in FENCE.finditer(text):
        line = text.count("\n", 0, match.start(3)) + 1
        yield Block(page.relative_to(ROOT).as_posix(), line, match[1] or "", match[2], match[3])


BLOCKS = [block for page in PAGES for block in _blocks_in(page)]


def marked(marker):
    return [block for block in BLOCKS if block.language in PYTHON and block.marker == marker]


def given_names(address):
    """What a block may use without defining it, since it stands for the reader's own code and data."""

    async def fetch_token():
        return "token"

    host, _, port = address.rpartition(":")
    return {
        "array": np.ones((1, 3), np.float32),
        "batches": [["one", "two"]] * 5,
        "fetch_token": fetch_token,
        "httpx": httpx,
        "list_hosts": lambda role: [SimpleNamespace(ip=host, port=port)],
        "one_thousand_rows": ["row"] * 1000,
        "resilient_infer": resilient_infer,
        "save": lambda value: None,
        "user_id": 17,
    }


def run(block, target_for, names):
    """`target_for` takes a protocol, and gives the target to use. Functions whose names begin with test_ are called."""
    tree = ast.increment_lineno(ast.parse(block.code), block.line - 1)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func)
        if function == "time.sleep":  # it paces a loop for the reader's eyes
            call.args[0] = ast.copy_location(ast.Constant(0), call)
        elif function in ("httpx.Client", "httpx.AsyncClient"):
            assert "transport" in [each.arg for each in call.keywords], "its requests would go to the URL's host"
        elif TAKES_A_TARGET.search(function):
            _aim(call, _protocol(call, function, block), target_for)

    names = {"__name__": "__main__", **names}
    try:
        if running := eval(compile(tree, block.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            asyncio.run(running)
        for name in [name for name in names if name.startswith("test_")]:
            names[name]()
    finally:
        names.clear()


def _protocol(call, function, block):
    if function.endswith("OpenAI"):
        return "openai"
    if function.endswith("Transport") or "resilient_infer.http" in block.code:
        return "v2-http"
    return next((each.value.value for each in call.keywords if each.arg == "protocol"), "v2-grpc")


def _aim(call, protocol, target_for):
    """Checks each target as it is written, and replaces it."""
    named = [each.value for each in call.keywords if each.arg in ("url", "target", "base_url")]
    targets = named or (call.args if ast.unparse(call.func) == "Failover" else call.args[:1])
    assert targets, "a client needs a target"
    for target in targets:
        if not re.match(r"fleet\.|Failover\(|Inventory\(", ast.unparse(target)):  # which lead to loopback themselves
            assert isinstance(target, ast.Constant), "a target must be written as a string"
            parse_url(target.value, http=not protocol.endswith("grpc"))
            target.value = target_for(protocol)
