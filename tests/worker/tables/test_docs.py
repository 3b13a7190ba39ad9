import re
import tempfile

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize(("page", "count"), [("tables.md", 2), ("serving.md", 3), ("spill.md", 1)])
def test_the_examples_in_the_manual_run(page, count, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert len(examples) == count
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    exec("\n".join(examples), {})
