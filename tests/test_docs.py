"""The manual's examples run: all Python, and every block of commands that needs only the demo."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, keep=lambda text: True):
    return [
        pytest.param(text, id=page.name)
        for page in PAGES
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        if keep(text)
    ]


@pytest.mark.parametrize("text", blocks("python"))
def test_python_examples(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(text, {})
    assert capsys.readouterr().out or "assert" in text


@pytest.mark.parametrize("text", blocks("sh", lambda text: "demo:" in text))
def test_commands(text, command):
    assert [command(*shlex.split(line)[1:])[0] for line in text.splitlines()] == [0] * text.count(
        "\n"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
