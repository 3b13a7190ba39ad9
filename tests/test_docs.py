import re

import pytest
import torch

from tests.support.daemon import Daemon
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_the_readme_leads_to_every_page(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_readmes_trainer_runs_and_is_evicted_from():
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)
    with Daemon("--memory-target", "256KiB") as daemon:

        def loader():
            for step in range(100_000):
                if daemon.events("outcome"):
                    return
                ids = torch.arange(8) + 8 * step
                yield ids, ids, torch.tensor([0, 4])

        names = {"loader": loader(), "loss": lambda user, item: user.sum() + item.sum()}
        exec(code.replace("127.0.0.1:7451", daemon.address), names)
        assert daemon.history()[0].state == "done"
