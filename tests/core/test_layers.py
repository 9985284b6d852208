"""Imports point one way, and the core does no I/O."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import resilient_infer

ROOT = Path(resilient_infer.__file__).parent
PURE = {
    "__future__",
    "abc",
    "bisect",
    "collections",
    "dataclasses",
    "enum",
    "functools",
    "hashlib",
    "heapq",
    "itertools",
    "math",
    "statistics",
    "types",
    "typing",
}
CORES = ("_core", "_triton.core")
VALUES = {"_records", "policy"}
BELOW = {
    "_core": VALUES,
    "_settings": set(),
    "_startup": set(),
    "discovery": {"_core", "_forks", "_settings", "_threads", "_transport"},
    "_triton.core": {"_core", *VALUES},
    "_codec": set(),
    "_transport": {"_forks", "_codec", "_conditions", "_core", "_threads"},
    "_protocols": {"_codec", "_core", "_triton.core", "_transport", *VALUES},
    "_telemetry": {"_core", "_failures", "_startup", "_transport", "_protocols", "discovery", *VALUES},
    "_runtime": {
        "_triton.core",
        "_telemetry",
        "_core",
        "_transport",
        "_protocols",
        "discovery",
        "events",
        "_cancel",
        "_conditions",
        "_forks",
        "_signals",
        "_threads",
        *VALUES,
    },
    "_triton": {
        "_cancel",
        "_codec",
        "_core",
        "_forks",
        "_triton.core",
        "_protocols",
        "_runtime",
        "_signals",
        "_threads",
        "_transport",
        *VALUES,
    },
    "_native": {
        "_settings",
        "_error_types",
        "_triton",
        "_triton.core",
        "_conditions",
        "_forks",
        "_threads",
        "_codec",
        "_core",
        "_transport",
        "_protocols",
        "_runtime",
        "discovery",
        "_cancel",
        "_failures",
        "errors",
        *VALUES,
    },
    "_llm": {"_conditions", "_protocols", "_runtime", "_transport"},
    "_httpx": {
        "_codec",
        "_conditions",
        "_core",
        "_failures",
        "_llm",
        "_native",
        "_protocols",
        "_runtime",
        "_transport",
        "discovery",
        "errors",
        *VALUES,
    },
}


def imports(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def modules(layer):
    found = sorted((ROOT / layer.replace(".", "/")).rglob("*.py"))
    assert found
    return found


def layer_of(name):
    return "_triton.core" if name.startswith("resilient_infer._triton.core") else name.split(".")[1]


@pytest.mark.parametrize("core", CORES)
def test_the_core_has_no_socket_thread_clock_or_global_random(core):
    for path in modules(core):
        foreign = {name for name in imports(path) if name.split(".")[0] not in {*PURE, "resilient_infer"}}
        assert foreign <= {"random.Random"}, path
        calls = [node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        assert not {"open", "print", "__import__", "Random"} & {getattr(call, "id", "") for call in calls}, path


@pytest.mark.parametrize("layer", BELOW)
def test_imports_point_one_way(layer):
    for path in modules(layer):
        ours = {layer_of(name) for name in imports(path) if name.startswith("resilient_infer.")}
        assert ours <= {layer, *BELOW[layer]}, path


def test_no_private_name_of_grpcio_is_imported():
    for path in modules(""):
        assert not [name for name in imports(path) if name.startswith("grpc.") and "._" in name], path


def test_what_gevent_patches_is_looked_up_when_it_is_used():
    for path in set(modules("")) - {*modules("testing"), *modules("cli")}:
        patched = ("queue.", "threading.", "socket.", "select.", "time.sleep")
        assert not [name for name in imports(path) if name.startswith(patched)], path


def test_importing_the_package_leaves_room_for_kserve():
    unwanted = ("tritonclient.grpc", "gevent", "opentelemetry")
    code = f"import sys, resilient_infer; print([m for m in {unwanted} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


MUTATORS = {"add", "append", "clear", "discard", "extend", "move_to_end", "pop", "remove", "setdefault", "update"}


def written_fields(tree):
    """Each attribute that the code assigns, deletes, or changes as a container."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in MUTATORS:
            target = node.func.value
        elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            target = node
        else:
            continue
        if isinstance(target, ast.Attribute) and target.attr.lstrip("_") != "effects":  # everyone's outbox
            yield target.attr


def defined_fields(tree):
    """Those that a class of this module sets in its body, or on `self` in its constructor."""
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for statement in owner.body:
            is_field = isinstance(statement, ast.Assign | ast.AnnAssign)
            for node in ast.walk(statement) if is_field or getattr(statement, "name", "") == "__init__" else ():
                if isinstance(getattr(node, "ctx", None), ast.Store):
                    if is_field and isinstance(node, ast.Name):
                        yield node.id
                    elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
                        yield node.attr


@pytest.mark.parametrize("core", CORES)
def test_each_field_is_written_only_by_the_module_that_defines_it(core):
    for path in modules(core):
        tree = ast.parse(path.read_text())
        assert set(written_fields(tree)) <= set(defined_fields(tree)), path


def test_that_check_finds_a_write_to_another_modules_field():
    tree = ast.parse(
        "class A:\n def __init__(self): self.own = 1\n def f(self, b): b.x = b.y[0] = 1; b.z.add(self.own)"
    )
    assert set(written_fields(tree)) - set(defined_fields(tree)) == {"x", "y", "z"}


def test_the_core_knows_no_server_and_no_blocked_thread():
    unwanted = re.compile(
        r"triton|torchserve|kserve|shared.memory|sequence_|can_block|\bblocking\b|blocked", re.IGNORECASE
    )
    for path in modules("_core"):
        assert not unwanted.findall(path.read_text()), path


def test_only_one_module_of_the_core_knows_of_one_address():
    for path in modules("_core"):
        if path.name != "one_address.py":
            assert not re.findall(
                r"one.address|OneAddress|\bFront\b|pools_sockets(?!:)|\.dedicated", path.read_text()
            ), path
