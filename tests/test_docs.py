"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if re.search(r"```\s*py", page.read_text(), re.IGNORECASE)]


def name(page):
    return page.name


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE, ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.+?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    assert len(blocks) == page.read_text().count("```py"), "a block would not be run"
    shutil.copy(ROOT / "tests/larq_models/fashion_mnist.h5", tmp_path / "model.h5")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"
