"""For MkDocs. The pages link to `../examples/`, which is outside the site, so each example becomes a page too."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for path in sorted((ROOT / "examples").rglob("*.py")):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, f"{name}.md", content=f"# {name}\n\n```python\n{path.read_text()}```\n"))
    return files


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./(examples/[\w/]+\.py)\)", r"](\1.md)", markdown)
