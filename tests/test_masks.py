"""Masks: every way to give one, and searches that are as strong within one."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images, same_results

IMAGES = random_images(24) // 2 + 64
BOX = (5, 1, 8, 4)
ALLOWED = torch.zeros(8, 8, dtype=torch.bool)
ALLOWED[1:4, 5:] = True


def blind_outside(model):
    """The same weights within the box, and none elsewhere."""
    inside = Linear()
    inside.weight.data = model.weight.data * ALLOWED.repeat(3, 1, 1).flatten()
    return inside


def leads(model):
    """(N, classes) gaps to the top class, and (N, classes, values) slopes within the box."""
    scores, weight = model(IMAGES / 255).detach() * 4096, blind_outside(model).weight.detach()
    return scores.amax(1, keepdim=True) - scores, weight - weight[scores.argmax(1)][:, None]


@pytest.mark.parametrize(
    ("method", "norm", "radius", "options"),
    [
        (ea.Linf(30 / 255), 1, 30, {}),
        (ea.Linf(30 / 255), 1, 30, {"access": "label"}),
        (ea.PGD(30 / 255), 1, 30, {}),
        (ea.L2(0.5), 2, 127, {}),
        (ea.L2(0.5, "cma"), 2, 127, {}),
        (ea.LBFGS(0.5), 2, 127, {}),
    ],
    ids=str,
)
def test_noise_within_a_mask_nears_the_optimum(method, norm, radius, options):
    model = Linear()
    gaps, slopes = leads(model)
    possible = (radius * slopes.norm(norm, dim=2) / gaps).nan_to_num(0).amax(1)
    result = ea.attack(model, IMAGES, None, method, 600, mask=BOX, **options)
    assert (possible > 1.4).sum() >= 6 and result.success[possible > 1.4].float().mean() >= 0.85
    assert (possible < 1).any() and not result.success[possible < 1].any()


@pytest.mark.parametrize(
    "method",
    [
        ea.Pixel(1),
        ea.Pixel(2),
        ea.Pixel(1, "de", 8),
        ea.Pixel(1, "random"),
        ea.SparsePGD(1),
        ea.Patch(3),
        ea.Patch(3, "random"),
        ea.UniversalPatch(0.01, 30),
    ],
    ids=str,
)
def test_a_planted_spot_in_a_small_mask_is_found_at_once(method):
    def model(x):
        spot = x[:, :, 57:59, 3:5].sum((1, 2, 3))
        return torch.stack([torch.full_like(spot, 0.5), spot], 1)

    images = torch.zeros(8, 3, 64, 64, dtype=torch.uint8)
    result = ea.attack(model, images, None, method, 14, mask=(3, 57, 6, 60))
    assert result.success.float().mean() >= 0.75


def test_one_pixel_tries_all_that_the_mask_allows_and_no_more():
    model, images = Linear((1, 8, 8)), torch.full((1, 1, 8, 8), 128, dtype=torch.uint8)
    result = ea.attack(
        lambda x: model(x) + 9 * torch.eye(4)[0], images, budget=2000, mask=(0, 0, 2, 1)
    )
    assert result.detail == ["every candidate was tried"] and 512 < result.queries[0] < 525


def test_a_search_cannot_slip_a_change_past_the_mask():
    class Cheat(ea.Search):
        def generate(self):
            return 255 - self.evaluator.originals[:, None]

        def evaluate(self, genes):
            own, images = self.evaluator, genes[:, 0]
            answers = own.oracle.ask(images, own.active)
            return own.consider(images, own.active, answers, own.goal)[:, None]

        render = update = staticmethod(lambda *_: None)

    class Cheating(ea.Method):
        threat, make_search = ea.L2Threat(None), staticmethod(Cheat)

    assert ea.attack(Linear(), IMAGES, None, Cheating(), 9).success.all()
    assert not ea.attack(Linear(), IMAGES, None, Cheating(), 9, mask=BOX).success.any()


def picture(form):
    def saved(folder):
        white = Image.fromarray(ALLOWED.numpy().astype(np.uint8) * 255)
        name, changed = form(white)
        changed.save(folder / name, quality=95)
        return folder / name

    return saved


@pytest.mark.parametrize(
    "form",
    [
        lambda _: "5, 1, 8, 4",
        lambda _: ALLOWED.numpy(),
        lambda _: ALLOWED.float().expand(24, 1, 8, 8),
        lambda _: ALLOWED.int().tolist(),
        lambda _: Image.fromarray(ALLOWED.numpy()),
        picture(lambda white: ("m.png", white.convert("RGBA"))),
        picture(lambda white: ("m.png", white.convert("P"))),
        picture(lambda white: ("m.png", white.point(lambda level: level // 255))),
        picture(lambda white: ("m.bmp", white.convert("1"))),
        picture(lambda white: ("m.jpg", white.resize((80, 80), Image.Resampling.NEAREST))),
    ],
)
def test_every_form_of_one_mask_gives_the_same_run(form, tmp_path):
    run = partial(ea.attack, Linear(), IMAGES, None, ea.Linf(30 / 255), 20)
    assert same_results(run(mask=form(tmp_path)), run(mask=ALLOWED))


def test_masks_follow_their_images_into_a_sample():
    masks = torch.eye(64, dtype=torch.bool)[:24].view(24, 8, 8)
    result = ea.attack(Linear(), IMAGES, None, ea.Pixel(1), 50, mask=masks, limit=15, unit_size=4)
    changed = (result.adversarial != IMAGES[result.index]).any(1)
    assert result.success.any() and torch.equal(
        changed[result.success], masks[result.index][result.success]
    )


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ((0, 0, 9, 4), "0,0,8,8"),
        ((4, 4, 2, 6), "left,top,right,bottom"),
        ("nothing.png", "neither a file nor a box"),
        (torch.ones(4, 4, dtype=torch.bool), r"shape \(4, 4\)"),
        (torch.ones(5, 8, 8, dtype=torch.bool), r"\(24, 8, 8\)"),
        (torch.rand(8, 8), "only true and false"),
        (torch.zeros(8, 8), "no pixel"),
        (torch.arange(24).view(-1, 1, 1).expand(24, 8, 8) != 7, "of image 7"),
        (Image.new("RGBA", (8, 8)), "transparent"),
        (object(), "bool array"),
    ],
)
def test_a_bad_mask_is_refused_before_any_query(mask, message):
    model = Linear()
    with pytest.raises(ea.InputError, match=message):
        ea.attack(model, IMAGES, mask=mask)
    assert model.received == 0


def test_the_option_is_recorded_reported_and_part_of_the_run(command, tmp_path):
    words = ("linf", "demo:mnist", "demo:mnist", "--eps=0.9", "--first=4", "--budget=60", "--out=a")
    code, printed, _ = command(*words, "--mask=7,7,21,21", "--criterion=top2")
    assert (
        code == 0 and "on 25% of the pixels, aiming at the true class out of the top 2" in printed
    )
    page = (tmp_path / "a/report.html").read_text()
    assert "--mask=7,7,21,21" in page and "--criterion=top2" in page
    code, _, message = command(*words, "--criterion=top2")
    assert code == 2 and "mask was" in message
    (tmp_path / "c.toml").write_text('mask = "7,7,21,21"\nthreats = "linf"\nlinf = 0.5')
    assert (
        "25% of"
        in command("compare", *words[1:3], "--first=2", "--budget=20", "--config=c.toml")[1]
    )
