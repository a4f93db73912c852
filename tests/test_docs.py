"""The manual's and the docstrings' examples run, and give what they say."""

import doctest
import inspect
import os
import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.contract import MethodContract

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, keep=lambda text: True):
    return [
        pytest.param(text, id=page.name)
        for page in PAGES
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        if keep(text)
    ]


def example(holding):
    """What the one example that holds this word defines."""
    (text,) = (block.values[0] for block in blocks("python", lambda text: holding in text))
    names = {"__name__": __name__}
    exec(text[: text.rindex("\n\n\n")], names)
    return names


def needs_torchattacks():
    if not os.environ.get("CI"):
        pytest.importorskip("torchattacks")


@pytest.mark.parametrize("text", blocks("python"))
def test_python_examples_print_what_their_comments_say(text, tmp_path, monkeypatch, capsys):
    """A figure that is "about" may differ by a third, as it does between devices."""
    if "torchattacks" in text:
        needs_torchattacks()
    monkeypatch.chdir(tmp_path)
    exec(text, {})
    promised, printed = re.findall(r"print\(.*\)  # (.*)", text), capsys.readouterr().out
    assert (promised or "\nassert " in text) and text.count("\n") < 40
    for line, promise in zip(printed.splitlines(), promised, strict=True):
        found, wanted = (re.split(r"([0-9.]+)", s) for s in (line, promise.removeprefix("about ")))
        assert found[::2] == wanted[::2]
        slack = 0.34 * promise.startswith("about ")
        assert [*map(float, found[1::2])] == pytest.approx([*map(float, wanted[1::2])], rel=slack)


@pytest.mark.parametrize("text", blocks("sh", lambda text: "demo:" in text))
def test_commands_do_their_work(text, command):
    for line in text.splitlines():
        assert command(*shlex.split(line)[1:])[0] == 0
    folders = list(Path("runs").iterdir())
    assert folders or " check " in text
    for folder in folders:
        results = ea.load_result(folder)
        for result in results if isinstance(results, list) else [results]:
            table = result.table()
            outcomes = ("fooled", "first_success", "least_linf", "pgd_accuracy")
            assert any(next(table[column] for column in outcomes if column in table))


class TestTheManualsAttack(MethodContract):
    method = example("SimBASearch")["SimBA"](ea.LinfThreat(12 / 255))


class TestTheManualsWrapper(MethodContract):
    is_random = stops_at_first_success = False

    @property
    def method(self):
        needs_torchattacks()
        return example("import torchattacks")["Momentum"](6 / 255)


@pytest.mark.parametrize("name", ea.__all__)
def test_public_docstrings_are_whole_and_their_examples_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing = getattr(ea, name)
    text = inspect.cleandoc(thing.__doc__)
    if inspect.isfunction(thing):
        assert [arg for arg in inspect.signature(thing).parameters if f" {arg}: " not in text] == []
        assert "Returns:" in text and ">>> " in text
        assert "Raises:" in text or name == "deap_operator"
    elif issubclass(thing, ea.Method) and thing is not ea.Method:
        assert [field.name for field in fields(thing) if f" {field.name}: " not in text] == []
    names = {"ea": ea, "torch": torch, "dataclass": dataclass, "__name__": __name__}
    test = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
