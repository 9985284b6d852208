"""The blocks for protocols that the fake fleet lacks, and the quick start, whose own model is served."""

import json
import zipfile

import pytest

from resilient_infer import Client

from ..support import servers
from ..support.installing import SERVERS
from . import manual

pytestmark = pytest.mark.servers

HANDLER = SERVERS / "models" / "torchserve_manual.py"


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """Both at once, since each takes seconds."""
    folder = tmp_path_factory.mktemp("s")
    [model] = manual.marked("test: kserve-model")
    (folder / "model.py").write_text(model.code)
    environment = {"MODELS": "kserve_manual", "QUICK_START": str(folder / "model.py")}
    with (
        servers.launched(servers.KServe, folder, "k", environment=environment) as [kserve],
        servers.launched(servers.TorchServe, folder, "t") as [torchserve],
    ):
        yield kserve.start(), torchserve.start()


@pytest.fixture(scope="module")
def kserve(started):
    return started[0].wait_ready()


@pytest.fixture(scope="module")
def torchserve(started):
    server = started[1].wait_ready()
    for name in ("densenet", "llama", "squeezenet"):
        manifest = {"runtime": "python", "model": {"modelName": name, "modelVersion": "1.0", "handler": HANDLER.name}}
        with zipfile.ZipFile(server.folder / "store" / f"{name}.mar", "w") as archive:
            archive.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest))
            archive.write(HANDLER, HANDLER.name)
    with Client(server.address_for("torchserve-management"), protocol="torchserve-management") as admin:
        for name in ("densenet", "llama"):
            admin.load_model(name, timeout=120)
    return server


@pytest.mark.parametrize("block", manual.marked("test: kserve"), ids=str)
def test_a_block_runs_on_kserve(block, kserve, capsys):
    manual.run(block, kserve.address_for, manual.given_names(kserve.address))
    if block.page.endswith("quickstart.md"):
        assert f"[42.] from {kserve.address}\n" in capsys.readouterr().out


@pytest.mark.parametrize("block", manual.marked("test: torchserve"), ids=str)
def test_a_block_runs_on_torchserve(block, torchserve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kitten.jpg").write_bytes(b"\xff\xd8\xff")
    manual.run(block, torchserve.address_for, manual.given_names(torchserve.address))
