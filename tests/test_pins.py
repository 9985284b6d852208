"""The servers' install scripts, with a stand-in for the installer that records how it is called."""

import os
import re
import shutil
import subprocess

import pytest

from .support.installing import SERVERS

PINS = sorted((SERVERS / "pins").glob("*.txt"))


def requirements(path):
    return [wanted for line in path.read_text().splitlines() if (wanted := line.partition("#")[0].strip())]


@pytest.mark.parametrize("path", PINS, ids=lambda path: path.stem)
def test_each_line_is_one_exact_version_and_covers_what_was_asked_for(path):
    pinned = requirements(path)
    assert pinned
    assert [line for line in pinned if not re.fullmatch(r"[\w.-]+==[\w.]+( ; .+)?", line)] == []
    if (asked := path.with_suffix(".in")).exists():
        assert {line for line in requirements(asked) if "==" in line} <= set(pinned), "run `make pins`"


def test_an_install_is_redone_when_its_pins_change_or_it_has_failed(tmp_path):
    scripts = shutil.copytree(SERVERS, tmp_path / "servers")
    pins, log, installer = scripts / "pins/dns.txt", tmp_path / "log", tmp_path / "micromamba"
    installer.write_text(
        "#!/bin/sh\necho installed >>log\nmkdir -p dns/bin\ncp micromamba dns/bin/coredns\n[ ! -e offline ]\n"
    )
    installer.chmod(0o700)

    def install():
        environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(["bash", scripts / "dns.sh", "install", "dns"], cwd=tmp_path, env=environment)
        return done.returncode, len(log.read_text().split())

    assert [install(), install()] == [(0, 1), (0, 1)]
    pins.write_text("coredns==99\n")
    (tmp_path / "offline").touch()
    assert install() == (1, 2)
    (tmp_path / "offline").unlink()
    assert [install(), install()] == [(0, 3), (0, 3)]
