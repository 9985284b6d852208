import subprocess
from pathlib import Path


def make_environment(folder, python, requirements, *, with_pip=False):
    """A virtual environment with these packages. Returns the folder of its programs."""
    subprocess.run([python, "-m", "venv", *([] if with_pip else ["--without-pip"]), folder], check=True)
    own = folder / "bin/python"
    quickest = ["bash", Path(__file__).parent.parent / "pip_install.sh", own]
    installer = [own, "-m", "pip", "install", "--quiet", "--no-compile"] if with_pip else quickest
    done = subprocess.run([*installer, *requirements], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder / "bin"
