"""Every form in which a model may answer, sound or not."""

from types import SimpleNamespace

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images

IMAGES = random_images(16)


def attack(change, labels=None, images=IMAGES, model_options=None, **options):
    network = Linear()
    model = ea.load_model(lambda x: change(network(x)), **model_options or {})
    return ea.attack(model, images, labels, **{"budget": 600} | options)


@pytest.fixture(scope="module")
def plain():
    return attack(lambda scores: scores)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.softmax(1),
        lambda s: s.log_softmax(1),
        lambda s: (s, None),
        lambda s: [s, torch.zeros(len(s), 2, 4, 4)],
        lambda s: {"logits": s, "features": s.repeat(1, 2)},
        lambda s: SimpleNamespace(logits=s),
        lambda s: s.numpy(),
        lambda s: s.tolist(),
        lambda s: s.squeeze(),
        lambda s: s[:, :, None, None],
    ],
)
def test_each_form_gives_the_same_decisions(change, plain):
    result = attack(change)
    assert torch.equal(result.success, plain.success) and 0 < result.success.sum() < 16
    assert torch.allclose(result.clean_confidence, plain.clean_confidence)


def test_probabilities_are_not_put_through_softmax_again():
    result = attack(lambda s: torch.tensor([0.99, 0.01]).expand(len(s), 2), budget=5)
    assert result.confidence.tolist() == pytest.approx([0.99] * 16)


def test_logits_that_first_look_like_probabilities():
    def model(x):
        return torch.stack([x.new_ones(len(x)), 5 * (x[:, 0, 3, 3] == 1).float()], 1)

    result = ea.attack(model, torch.zeros(1, 1, 8, 8))
    assert result.success.all() and result.overhead == {} and not result.notes
    assert result.confidence.item() == pytest.approx(torch.tensor(4.0).sigmoid().item())


def test_an_ambiguous_output_lists_the_choices(plain):
    with pytest.raises(ea.InputError, match=r"a \(1, 4\), b \(1, 8\)"):
        attack(lambda s: {"a": s, "b": s.repeat(1, 2)})
    result = attack(lambda s: (s.repeat(1, 2), s), model_options={"output_key": 1})
    assert torch.equal(result.success, plain.success)


@pytest.mark.parametrize("squash", [lambda v: v, torch.sigmoid])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_output_is_two_classes(squash, shape):
    expected = attack(lambda s: s[:, :2])
    result = attack(lambda s: squash(s[:, 1] - s[:, 0]).view(shape))
    assert torch.equal(result.success, expected.success) and result.success.any()
    assert torch.allclose(result.clean_confidence, expected.clean_confidence)


def test_one_logit_that_first_looks_like_a_probability():
    result = ea.attack(lambda x: 0.3 - x[:, 0, 4, 4] * 2, torch.zeros(1, 1, 8, 8))
    assert (result.labels.item(), result.predicted.item(), result.success.item()) == (1, 0, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.repeat(2, 1), "one row of scores per image"),
        (lambda s: s[:, :, None].expand(-1, -1, 3), "one row of scores per image"),
        (lambda s: None, "null"),
        (lambda s: s.argmax(1), "number of classes"),
    ],
)
def test_an_output_that_is_no_table_of_scores(change, message):
    with pytest.raises(ea.InputError, match=message):
        attack(change)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [0, 1])
def test_nan_or_infinity_is_never_a_success(bad, column):
    def model(x):
        scores = torch.tensor([2.0, 1.0, 0.5]).repeat(len(x), 1)
        scores[x.flatten(1).amax(1) == 1, column] = bad
        return scores

    result = ea.attack(model, torch.zeros(2, 1, 8, 8), budget=20)
    assert result.status == [ea.Status.ERROR] * 2 and result.summary()["robust"] == 0
    assert "NaN or infinite" in result.notes[0]


def test_nan_for_the_clean_image():
    result = attack(lambda s: s * torch.nan)
    assert result.status == [ea.Status.ERROR] * 16 and (result.queries == 1).all()


def test_log_probabilities_may_underflow(plain):
    result = attack(lambda s: torch.cat([s.softmax(1), torch.zeros(len(s), 1)], 1).log())
    assert torch.equal(result.success, plain.success) and ea.Status.ERROR not in result.status


@pytest.mark.parametrize("method", [ea.Pixel(1), ea.Pixel(3), ea.Pixel(1, "de", 10)])
def test_a_constant_model(method):
    result = attack(torch.zeros_like, method=method, budget=80)
    assert result.status == [ea.Status.INCONCLUSIVE] * 16
    assert torch.equal(result.adversarial, IMAGES)
    assert "never moved" in result.notes[0]


@pytest.mark.parametrize("classes", [2, 10])
def test_luck_is_no_success_against_a_random_model(classes):
    result = attack(lambda s: torch.randn(len(s), classes), budget=300)
    assert not result.success.any() and result.queries.max() <= 300
    assert any("19 of 20" in note for note in result.notes)


def test_a_slightly_noisy_model_is_still_fooled(plain):
    result = attack(lambda s: s + 0.01 * torch.randn_like(s))
    assert any("vary" in note for note in result.notes)
    assert result.success.sum() >= plain.success.sum() - 1
    assert (Linear().predict(result.adversarial) != result.labels)[result.success].all()


def test_a_near_tie_that_the_second_query_undoes_is_no_success():
    seen = set()

    def model(x):
        lead = torch.full((len(x),), -1e-6)
        for place, image in enumerate(x):
            if image.any() and image.numpy().tobytes() not in seen:
                lead[place] = 1e-6
            seen.add(image.numpy().tobytes())
        return torch.stack([torch.zeros(len(x)), lead + 9 * x[:, 0, 0, 0]], 1)

    result = ea.attack(model, torch.zeros(1, 1, 6, 6), budget=100, device="cpu")
    assert result.adversarial[0, 0, 0, 0] == 255 and result.success.all()
    assert not result.notes


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda s: s.softmax(1).round(decimals=2), {}),
        (lambda s: s.softmax(1) * (s >= s.topk(2).values[:, 1:]), {}),
        (lambda s: s.argmax(1), {"model_options": {"class_names": 4}}),
        (lambda s: s, {"access": "label"}),
        (lambda s: s, {"access": "top5"}),
    ],
)
def test_the_search_gets_by_on_less_than_full_scores(change, options, plain):
    result = attack(change, **options)
    assert result.success.sum() >= plain.success.sum() - 1
    assert not (result.success & ~plain.success).any()


def test_the_top_classes_are_not_renormalised():
    result = attack(lambda s: torch.tensor([0.5, 0.2, 0, 0]).expand(len(s), 4), budget=3)
    assert result.confidence.tolist() == pytest.approx([0.5] * 16)
