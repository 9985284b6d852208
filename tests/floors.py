"""The lowest versions that pyproject.toml declares, for `make compat`.

python -m tests.floors constraints   prints them for pip
python -m tests.floors check         fails unless they are the ones installed
"""

import sys
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOR_DEVELOPERS = ("test", "docs", "dev")


def requirements():
    """What users install: the dependencies, and those of every extra that is meant for them."""
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name not in FOR_DEVELOPERS]
    declared = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    return [each for each in declared if each.name != project["name"]]


def floor(requirement):
    for specifier in requirement.specifier:
        if specifier.operator == ">=":
            return Version(specifier.version)
    raise SystemExit(f"pyproject.toml gives no lowest version for {requirement}")


def main(command):
    floors = [(each.name, floor(each)) for each in requirements() if not each.marker or each.marker.evaluate()]
    for name, lowest in floors:
        if command == "constraints":
            print(f"{name}=={lowest}")
        elif Version(version(name)) != lowest:
            raise SystemExit(f"{name} {version(name)} is installed, but pyproject.toml's lowest is {lowest}")


if __name__ == "__main__":
    main(*sys.argv[1:])
