"""pyproject.toml declares what the package imports, each with a lowest version."""

import ast
import sys
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

import resilient_infer

from . import floors

OPTIONAL = {"ml_dtypes", "pandas"}  # used only where something else has installed them
DISTRIBUTIONS = {
    "google": "protobuf",
    "grpc": "grpcio",
    "opentelemetry": "opentelemetry-api",
    "rapidjson": "python-rapidjson",
    "tomllib": "tomli",  # on Python 3.10, which lacks it
    "yaml": "PyYAML",
}


def imported_packages():
    for path in Path(resilient_infer.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_import_is_declared():
    declared = {canonicalize_name(each.name) for each in floors.requirements()}
    imported = set(imported_packages()) - sys.stdlib_module_names - OPTIONAL
    assert "grpc" in imported
    assert [name for name in imported if canonicalize_name(DISTRIBUTIONS.get(name, name)) not in declared] == []


def test_the_check_of_floors_fails_for_any_other_version(monkeypatch):
    installed = {each.name: str(floors.floor(each)) for each in floors.requirements()}
    monkeypatch.setattr(floors, "version", installed.get)
    floors.main("check")
    installed["grpcio"] += ".1"
    with pytest.raises(SystemExit, match=r"grpcio .* is installed, but"):
        floors.main("check")
