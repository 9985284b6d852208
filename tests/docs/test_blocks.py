"""The blocks that need no real server."""

import re
import subprocess
import sys

import numpy as np
import pytest

from resilient_infer import Client, events
from resilient_infer.testing import Fleet

from ..support.clients import Clients
from . import manual

MARKERS = ("", "test: own-process", "test: kserve", "test: kserve-model", "test: torchserve")
OTHER_LANGUAGES = ("sh", "text", "toml", "yaml")
MODELS = {
    "churn": lambda inputs: {"risk": inputs["age"] / 100},
    "doubler": lambda inputs: {"Y": 2 * inputs["X"]},
    "minilm": lambda inputs: {"embedding": np.ones((len(inputs["text"]), 4), np.float32)},
    "ranker": lambda inputs: {"scores": np.ones(3, np.float32)},
    "resnet": lambda inputs: {"scores": np.ones(3, np.float32)},
}
RUNS_A_MODEL = re.compile(r"\.(infer|map|create|post)\(")
# The README's are also run with the oldest and the newest dependencies.
ON_THE_FLEET = [
    pytest.param(block, id=str(block), marks=() if block.page == "README.md" else pytest.mark.once)
    for block in manual.marked("")
]


@pytest.mark.once
def test_every_block_of_python_is_run_or_says_why_not():
    assert all(manual.marked(marker) for marker in MARKERS)
    assert any(block.page == "README.md" for block in manual.marked(""))
    assert 2 * len(manual.BLOCKS) == sum(page.read_text().count("```") for page in manual.PAGES)
    for block in manual.BLOCKS:
        assert block.language in (*manual.PYTHON, *OTHER_LANGUAGES), str(block)
        assert block.marker in MARKERS or re.fullmatch(r"not run: \w.*", block.marker), str(block)


@pytest.mark.parametrize("block", ON_THE_FLEET)
def test_a_block_runs_on_the_fake_fleet(block, monkeypatch):
    monkeypatch.setattr(events, "_subscribers", dict(events._subscribers))
    with (
        Fleet(1, models=MODELS, language_models={"chat": lambda prompt: "Once upon a time"}) as fleet,
        Client(fleet.url) as client,
        Clients("http" if "resilient_infer.http" in block.code else "grpc") as drop_ins,
    ):
        names = manual.given_names(fleet[0].address)
        names |= {"client": client, "inputs": drop_ins.inputs(INPUT=names["array"])}
        targets = {"v2-grpc": fleet.url, "v2-http": fleet.http_url, "openai": f"{fleet.http_url}/v1"}
        manual.run(block, targets.__getitem__, names)
        if RUNS_A_MODEL.search(block.code) and not re.search(r"Fleet\(|UNKNOWN_MODEL", block.code):
            assert fleet[0].executions


@pytest.mark.once
@pytest.mark.parametrize("block", manual.marked("test: own-process"), ids=str)
def test_a_block_that_changes_its_process_runs_in_another(block):
    assert "Client(" not in block.code, "its target would not be replaced"
    done = subprocess.run([sys.executable, "-c", block.code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
