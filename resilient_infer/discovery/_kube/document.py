"""Parses the text of a kubeconfig. Errors never quote it, since it holds secrets."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from .access import read_file
from .problems import Refusal


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """To kubectl, an unquoted 2024-01-31, 12:30 or = is text. PyYAML would see a date, a number and a special key."""

    def construct_integer(self, node: yaml.ScalarNode) -> object:
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
_Loader.add_constructor("tag:yaml.org,2002:value", _Loader.construct_yaml_str)


def read_document(path: Path) -> dict[str, Any]:
    """Like kubectl, it ignores any document after the first."""
    content = read_file(path, "the kubeconfig")
    try:
        try:
            # JSON is tried apart from YAML, since it may be indented with tabs, which YAML forbids.
            fields = json.loads(content)
        except ValueError:
            fields = next(yaml.load_all(content, _Loader), None)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else f": {_reason(error)}"
        raise Refusal(f"the kubeconfig {path} is not valid YAML{where}") from None
    if not isinstance(fields, dict | None):
        raise Refusal(f"the kubeconfig {path} must be a mapping, with clusters, contexts and users")
    return fields or {}


def _reason(error: Exception) -> str:
    if position := getattr(error, "position", None):
        return f"byte {position} is not UTF-8 text"
    return "it is not UTF-8 text, or has a malformed value"
