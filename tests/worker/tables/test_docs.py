import re

from tests.support.programs import ROOT


def test_the_examples_in_the_manual_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.DOTALL)
    assert len(examples) == 2
    exec("\n".join(examples), {})
