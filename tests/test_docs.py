"""The manual's examples run."""

import pathlib
import re

import pytest

from ranks import on_mesh

ROOT = pathlib.Path(__file__).parents[1]


@on_mesh((4,))
@pytest.mark.parametrize("page", ["README.md", "docs/layouts.md", "docs/eager.md", "docs/custom-ops.md"])
def test_the_code_of_a_page_runs(mesh, page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})
