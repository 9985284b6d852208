"""No file of the package imports itself by way of others, be it under `TYPE_CHECKING` or inside a function."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import resilient_infer


def modules_under(root):
    """Each module's dotted name, and its file."""
    paths = {path.relative_to(root.parent).with_suffix("").parts: path for path in sorted(root.rglob("*.py"))}
    return {".".join(parts).removesuffix(".__init__"): path for parts, path in paths.items()}


def imported_by(module, modules):
    """The modules that it names, and the packages whose `__init__` Python runs on the way to them."""
    path, named = modules[module], set()
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            named.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            # `from package import submodule` takes no name from the package's `__init__`.
            named.update(
                f"{source}.{each.name}" if f"{source}.{each.name}" in modules else source for each in node.names
            )
    on_the_way = {each for each in modules for name in named if is_within(name, each) and not is_within(module, each)}
    return sorted((named | on_the_way) & modules.keys())


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def find_circle(root):
    """One circle, as "a -> b -> a" where a imports b, or None."""
    modules = modules_under(root)
    graph = {module: list(imported_by(module, modules)) for module in modules}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(reversed(error.args[1]))
    return None


def test_the_package_has_no_import_circle():
    circle = find_circle(Path(resilient_infer.__file__).parent)
    assert circle is None, f"these files import each other: {circle}"


@pytest.mark.parametrize(
    ("files", "circle"),
    [
        ({"a": "from .b import B", "b": "from . import c", "c": "import p.a"}, "p.a -> p.b -> p.c -> p.a"),
        ({"a": "from .b import B", "b": "if TYPE_CHECKING:\n    from .a import A"}, "p.a -> p.b -> p.a"),
        ({"a": "from .b import B", "b": "def f():\n    from p import a"}, "p.a -> p.b -> p.a"),
        ({"__init__": "from .a import A", "a": "from . import VERSION"}, "p -> p.a -> p"),
        ({"a": "from .q.b import B", "q/__init__": "from ..a import A", "q/b": ""}, "p.a -> p.q -> p.a"),
        ({"__init__": "from .a import A", "a": "from . import b", "b": "import json"}, None),
    ],
    ids=["three files", "for types", "in a function", "a name of the package", "through an __init__", "a re-export"],
)
def test_a_circle_is_found_and_named(tmp_path, files, circle):
    for name, source in {"__init__": "", **files}.items():
        path = tmp_path / "p" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    assert find_circle(tmp_path / "p") == circle
