"""The manual's examples run, its links lead somewhere, and its list of names is current."""

import pathlib
import re
import runpy

import pytest

import shardwise as sw
from ranks import on_mesh

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
ON_FOUR_RANKS = [
    "README.md",
    "docs/agreement.md",
    "docs/checkpoints.md",
    "docs/compile.md",
    "docs/custom-ops.md",
    "docs/data.md",
    "docs/debugging.md",
    "docs/eager.md",
    "docs/experts.md",
    "docs/halos.md",
    "docs/huggingface.md",
    "docs/long-contexts.md",
    "docs/layouts.md",
    "docs/lightning.md",
    "docs/pipelines.md",
    "docs/strategies.md",
    "docs/tensor-parallel.md",
    "docs/random.md",
    "docs/tracing.md",
    "docs/training.md",
    "docs/tutorial.md",
]


def text_of(page):
    return page.read_text(encoding="utf-8")


def run(page):
    """Its Python blocks as one script, with the page's own line numbers."""
    text, lines = text_of(ROOT / page), []
    for block in FENCE.finditer(text):
        if block[1] == "python":
            lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines)) + block[2].splitlines()
    assert lines
    exec(compile("\n".join(lines), str(ROOT / page), "exec"), {"__name__": "__main__"})


@pytest.mark.on_host
@on_mesh((4,), seconds=300)
@pytest.mark.parametrize("page", ON_FOUR_RANKS)
def test_the_code_of_a_page_runs(mesh, folder, monkeypatch, page):
    monkeypatch.chdir(folder)
    with sw.random_mode("exact"):  # puts the mode back
        run(page)


@pytest.mark.parametrize("page", ["docs/auto-plan.md", "docs/dry-run.md"])
def test_a_page_shows_what_its_code_prints(capsys, page):
    run(page)
    assert capsys.readouterr().out.strip() in text_of(ROOT / page)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    prose = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", text_of(page)))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_uses_only_names_that_exist(page):
    assert [name for name in re.findall(r"\bsw\.(?!hf\b)(\w+)", text_of(page)) if not hasattr(sw, name)] == []


def test_the_api_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "api_page.py"))
    assert text_of(script["PAGE"]) == script["page"](), "run python scripts/api_page.py"
