"""A user's own methods, threats and encodings."""

import runpy
from dataclasses import dataclass, make_dataclass
from functools import partial

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.contract import MethodContract
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results

IMAGES = random_images(12) // 2 + 64


def least(kind, *settings):
    return make_dataclass("Least", [("shrink", bool, True)], bases=(kind,), frozen=True)(*settings)


def least_distances(model, dual):
    """In levels: to the nearest boundary, in the norm whose dual this is."""
    scores, weight = model(IMAGES / 255).detach() * 4096, model.weight.detach()
    slopes = (weight - weight[scores.argmax(1)][:, None]).norm(dual, dim=2)
    return ((scores.amax(1, keepdim=True) - scores) / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize(
    ("method", "dual", "options", "slack"),
    [
        (least(ea.Linf, "60/255"), 1, {}, 1.2),
        (least(ea.Linf, "60/255"), 1, {"access": "label"}, 2),
        (least(ea.PGD, "60/255", 400), 1, {}, 1.1),
        (least(ea.L2, 3), 2, {}, 1.5),
        (least(ea.L2, 3, "cma"), 2, {}, 2),
    ],
    ids=str,
)
def test_any_search_goes_on_towards_the_least_distance(method, dual, options, slack):
    model = Linear()
    result = ea.attack(model, IMAGES, None, method, 1000, **options)
    optimum = least_distances(model, dual)
    optimum = optimum.floor() + 1 if dual == 1 else optimum / 255
    assert result.success.all() and (result.distance >= optimum).all()
    assert (result.distance / optimum).median() <= slack
    assert torch.equal(model.predict(result.adversarial), result.predicted)


@pytest.mark.parametrize(
    "method", [least(ea.Patch, 6), least(ea.SparsePGD, 9), ea.Pixel(9, "de", 8, True)], ids=str
)
def test_patches_and_pixels_shrink_to_the_one_that_matters(method):
    model = lambda x: torch.stack([0 * x[:, 0, 0, 0] + 0.7, x[:, 0, 2:6, 2:6].amax((1, 2))], 1)  # noqa: E731
    result = ea.attack(model, torch.zeros(6, 1, 8, 8, dtype=torch.uint8), None, method)
    assert result.success.all() and result.distance.median() == 1


@dataclass(frozen=True)
class Mean(ea.Threat):
    bound: float

    def distance(self, originals, changed):
        return (changed.double() - originals).abs().mean((1, 2, 3))


@dataclass(frozen=True)
class Darken(ea.Method):
    """By queries alone, one image and one level at a time, in a loop of its own."""

    threat: Mean
    shrink: bool = False

    def make_search(self, evaluator):
        return ea.ExternalSearch(evaluator, self.attack)

    def attack(self, model, images, goal):
        for place in range(len(images)):
            for level in range(1, 21):
                model(images[place, None] - level / 255)
        return images - 20 / 255


def test_a_users_threat_bounds_an_external_attack_whose_queries_find_their_rows():
    model = Linear()
    shades = torch.stack([model.predict(IMAGES - level) for level in range(16)], 1)
    changed = shades != shades[:, :1]
    result = ea.attack(model, IMAGES, None, Darken(Mean(15.5)), 40)
    assert changed.any() and torch.equal(result.success, changed.any(1))
    assert torch.equal(
        result.first_success[result.success], changed.int().argmax(1)[result.success] + 2
    )
    assert result.queries.sum() == model.received and result.queries.min() == 23
    assert result.summary()["threat"] == "Mean 15.5"
    short = ea.attack(model, IMAGES, None, Darken(Mean(15.5)), 15)
    assert short.queries.max() <= 15 and short.summary()["robust"] == 0


@dataclass(frozen=True)
class Backward(ea.Method):
    """It calls `backward`, which on the user's own module would leave gradients behind."""

    needs_gradients, threat = True, ea.LinfThreat(6 / 255)

    def make_search(self, evaluator):
        def attack(model, images, goal):
            for _ in range(2):
                images = images.detach().requires_grad_()
                goal.loss(model(images)).sum().backward()
                images = images + 3 / 255 * images.grad.sign()
            return images

        return ea.ExternalSearch(evaluator, attack, any_criterion=True)


class JustAcross(ea.Method):
    """One exact step to the nearest class's boundary and a hair beyond, as DeepFool takes."""

    needs_gradients = True

    def __init__(self, eps):
        self.threat = ea.L2Threat(eps)

    def make_search(self, evaluator):
        def attack(model, images, goal):
            margin = goal.margin(model(images.requires_grad_()))
            (slope,) = torch.autograd.grad(margin.sum(), images)
            found = images - 1.001 * slope * (margin / slope.square().sum((1, 2, 3))).view(
                -1, 1, 1, 1
            )
            model(found)
            return found

        return ea.ExternalSearch(evaluator, attack)


def test_a_change_that_rounding_undoes_never_leaves_a_model_robust():
    weights = torch.linspace(-1, 1, 192)

    def model(x):
        lead = (x - IMAGES[:1].to(x.device) / 255).flatten(1) @ weights.to(x.device) - 0.05
        return torch.stack([0 * lead, lead], 1)

    assert ea.attack(model, IMAGES[:1], None, JustAcross(0.2)).success.all()
    assert ea.attack(model, IMAGES[:1], None, JustAcross(0.007)).status == [ea.Status.INCONCLUSIVE]


class TestBackward(MethodContract):
    method = Backward()
    is_random = stops_at_first_success = False


SCRIPT = """
import torch
import evo_attack as ea

DROP = 0.15

class Noise(ea.Search):
    def generate(self):
        genes = torch.empty(self.searches, 2, *self.shape, device=self.generator.device)
        return genes.uniform_(-9, 9, generator=self.generator)

    def render(self, images, genes):
        return (images + genes).clamp(0, 255).byte()

    def update(self, genes, fitness):
        pass

class Mine(ea.Method):
    threat = ea.LinfThreat(9 / 255)

    def __init__(self, label):
        self.label = label

    def make_search(self, evaluator):
        return Noise(evaluator)

class Falls(ea.Criterion):
    def margin(self, outputs, goal):
        return goal.clean[:, 0] - outputs[:, 0] - DROP
"""


def from_a_file(folder, text=SCRIPT):
    (folder / "mine.py").write_text(text)
    names = runpy.run_path(str(folder / "mine.py"))
    return {"method": names["Mine"]("<b>"), "criterion": names["Falls"]()}


def test_classes_from_a_users_file_run_on_workers_and_their_folder_opens_without_them(tmp_path):
    pytest.importorskip("distributed")
    run = partial(
        ea.attack,
        Linear(),
        IMAGES,
        budget=40,
        unit_size=4,
        mask=(0, 0, 8, 7),
        **from_a_file(tmp_path),
    )
    result = run(workers=2, out=tmp_path / "run")
    assert result.success.any() and same_results(result, run())
    loaded = ea.load_result(tmp_path / "run")
    assert (loaded.method.name, loaded.method.label, loaded.method.threat.bound) == (
        "Mine",
        "<b>",
        9,
    )
    assert loaded.summary() == result.summary() and loaded.plot()


def test_a_comparison_with_a_users_method_loads(tmp_path):
    methods = [from_a_file(tmp_path)["method"], ea.Linf(9 / 255), ea.Linf(2 / 255)]
    found = ea.compare(Linear(), IMAGES, None, methods, 30, out=tmp_path / "run")
    assert ea.load_result(tmp_path / "run").summary() == found.summary()
    assert [case["bound"] for case in found.summary()["worst_case"]] == [9, 2]


def test_a_search_that_overshoots_the_bound_shows_nothing(tmp_path):
    result = ea.attack(
        Linear(), IMAGES, budget=60, **from_a_file(tmp_path, SCRIPT.replace("-9, 9", "-30, 30"))
    )
    assert result.status == [ea.Status.INCONCLUSIVE] * 12 and result.notes[0].code == "beyond_bound"


def test_a_run_is_not_read_back_for_an_edited_search(tmp_path):
    run = partial(ea.attack, Linear(), IMAGES, budget=9, out=tmp_path / "run")
    run(**from_a_file(tmp_path))
    assert run(**from_a_file(tmp_path, f"# a comment\n{SCRIPT}")).notes[-1].code == "read_back"
    for old, new in (("-9, 9", "-8, 8"), ("0.15", "0.25")):
        with pytest.raises(ea.InputError, match="own code checksum"):
            run(**from_a_file(tmp_path, SCRIPT.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".byte()", "", "render must return a torch.uint8"),
        ("self.searches, 2", "12, 2", "per_search"),
        ("return Noise(evaluator)", "return Noise", "must return a Search"),
        ("ea.LinfThreat(9 / 255)", "'small'", "must be a Threat"),
        ("Noise(ea.Search)", "Noise(ea.GradientSearch)", "needs_gradients = True"),
    ],
)
def test_the_usual_slips_are_named(tmp_path, old, new, message):
    with pytest.raises(ea.InputError, match=message):
        ea.attack(Linear(), IMAGES, **from_a_file(tmp_path, SCRIPT.replace(old, new)))


@dataclass(frozen=True, kw_only=True)
class Colour(ea.Encoding):
    step: float = 0.2

    def initialise(self, count, shape, generator):
        return torch.rand(count, 3, generator=generator, device=generator.device)

    def mutate(self, parents, generation, generator):
        return torch.normal(parents, self.step, generator=generator).clamp(0, 1)

    def render(self, genomes, shape):
        return (255 * genomes).byte()[:, :, None, None].expand(-1, *shape)


def test_a_users_encoding_finds_the_best_colours_and_resumes(tmp_path):
    model = lambda x: 9 * x.mean((2, 3))  # noqa: E731
    run = partial(ea.fool, model, SHAPE, Colour(), 600)

    def stop(progress):
        if progress.fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=stop)
    fooled, loaded = run(out=tmp_path), ea.load_result(tmp_path)
    assert torch.equal(fooled.genomes, torch.eye(3)) and fooled.history == run().history
    assert torch.equal(loaded.genomes, fooled.genomes) and loaded.encoding.step == 0.2
    assert "Colour images" in (tmp_path / "report.html").read_text()
