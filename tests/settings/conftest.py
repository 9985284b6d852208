import pytest


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes the settings file, from text or bytes, and puts it in force."""
    path = tmp_path / "settings.toml"

    def write(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setenv("RESILIENT_INFER_CONFIG", str(path))
        return path

    return write
