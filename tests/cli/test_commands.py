import json
import subprocess
import sys
from pathlib import Path

import pytest

import evo_attack as ea
from evo_attack.cli import app
from tests.servers.fake import FakeServer

MNIST = ("demo:mnist", "demo:mnist", "--limit", 10, "--budget", 50)


def test_json_gives_the_same_figures_as_python(command):
    code, printed, _ = command("pixel", *MNIST, "--pixels", 20, "--seed", 2, "--json")
    summary = json.loads(printed)
    expected = ea.attack("demo:mnist", "demo:mnist", None, ea.Pixel(20), 50, 2, limit=10).summary()
    assert code == 0 and summary["fooled"] == expected["fooled"] > 0
    assert summary["queries"] == expected["queries"]
    assert (Path(summary["folder"]) / "results.csv").exists()


def test_the_table_names_the_budget_and_the_denominators(command):
    code, printed, _ = command("pixel", *MNIST, "--target", "all", "--out", "[bold]run")
    assert code == 0 and "Robust accuracy within 50 queries" in printed
    assert "of 90" in printed and "[bold]run" in printed


def test_what_a_model_prints_stays_out_of_the_json(command):
    Path("net.py").write_text("def talk(x):\n    print('hello')\n    return x.flatten(1)[:, :10]")
    assert json.loads(command("pixel", "net.py:talk", *MNIST[1:], "--json")[1])["images"] == 10


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((*MNIST, "--pixels", 0), 2, "pixels must be"),
        ((*MNIST, "--pixels", 785), 2, "28x28"),
        ((*MNIST, "--pixles", 3), 2, "--pixels"),
        ((*MNIST, "--target", 10), 2, "0 to 9"),
        (("demo:mnist", "[/nowhere]"), 2, "[/nowhere]"),
        ((".", "demo:mnist"), 2, "comes before the images"),
        (("nothing", "demo:mnist"), 2, "names no model"),
        ((*MNIST, "--shape", "3x28x28"), 1, "The model failed"),
    ],
)
def test_a_fault_gets_a_message_and_no_traceback(command, arguments, code, message):
    returned, printed, complaint = command("pixel", *arguments)
    assert (returned, printed) == (code, "") and message in complaint
    assert not list(Path().glob("runs/*"))


def test_a_run_with_errors_does_not_exit_with_zero(command):
    assert command("pixel", *MNIST, "--max-queries", 30)[0] == 1


def test_the_demo(command):
    code, printed, _ = command("demo", "--out", "demo")
    assert code == 0 and "Fooled within" in printed
    assert len(list(Path("demo").rglob("adversarial/*.png"))) > 20
    assert Path("demo/report.html").read_text().count("<h1>") == 4


def test_help_comes_from_the_dataclass_and_imports_no_torch():
    script = "from evo_attack.cli import main; main(['pixel', '--help'])"
    hide_torch = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; "
    done = subprocess.run([sys.executable, "-c", hide_torch + script], capture_output=True)
    assert done.returncode == 0 and b"How many pixels may change" in done.stdout


def test_an_option_typed_at_its_default_still_overrides_a_file_or_a_preset(command):
    Path("plan.toml").write_text("threats = ['linf']\nlinf = [0.1]\nbudget = 5\nseed = 7")
    command("compare", *MNIST[:4], "--config", "plan.toml", "--seed", 0, "--out", "compare")
    command(
        "fool", "demo:mnist", "--paper", "--mutation-rate", 0.2, "--generations", 1, "--out", "fool"
    )
    compared, fooled = (
        json.loads(Path(run, "run.json").read_text()) for run in ("compare", "fool")
    )
    assert (compared["settings"]["seed"], compared["settings"]["budget"]) == (0, 5)
    assert (fooled["encoding"]["rate"], fooled["encoding"]["step_index"]) == (0.2, 15)


@pytest.mark.parametrize("arguments", [("check", "demo:mnist"), ("replay", "run", "demo:mnist")])
def test_commands_that_use_no_workers_refuse_them(command, arguments):
    code, _, complaint = command(*arguments, "--workers", 2)
    assert code == 2 and "--workers" in complaint


def test_an_attack_imports_only_what_it_needs(tmp_path):
    hide = "import sys; sys.modules.update(dict.fromkeys(['scipy', 'torch._dynamo', 'httpx2'])); "
    for method in ("pixel", "universal-patch"):
        words = [method, *map(str, MNIST), "--out", method] + ["--steps=2"] * (method != "pixel")
        script = f"{hide}from evo_attack.cli import main; main({words})"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        assert (tmp_path / method / "report.html").exists()


@pytest.mark.parametrize("name", [name for name in app if not name.startswith("-")])
def test_no_option_has_two_meanings(name):
    names = [
        name for argument in app[name].assemble_argument_collection() for name in argument.names
    ]
    assert {name for name in names if name.startswith("--") and names.count(name) > 1} == set()


def test_rate_paces_the_server_of_a_fooling_run(command):
    with FakeServer() as server:
        command(
            "fool", server.url(), "--rate", 20, "--budget", 40, "--out=run", "--encoding=direct"
        )
    record = json.loads(Path("run/run.json").read_text())
    assert (record["model"]["options"], record["encoding"]["rate"]) == ({"rate": 20}, 0.2)
    assert "--mutation-rate=0.2" in Path("run/report.html").read_text()


def test_bounds_may_be_repeated_or_have_commas_between(command):
    bounds = ("--threats", "linf,l2", "--linf", "2/255, 0.1", "--l2", 1, "--l2", 2, "--budget", 3)
    summary = json.loads(command("compare", *MNIST[:4], *bounds, "--json")[1])
    assert [case["bound"] for case in summary["worst_case"]] == [2, 25, 1, 2]


def test_a_new_patch_run_is_not_checked_as_a_resumed_one(command):
    summary = json.loads(command("universal-patch", *MNIST, "--steps", 2, "--json")[1])
    assert set(summary["overhead"]) == {"training the patch", "trying other areas"}
