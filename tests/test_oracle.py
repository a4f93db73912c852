from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import evo_attack as ea
from evo_attack.models.devices import BatchSizes, default_batch_size
from evo_attack.models.session import Session
from evo_attack.testing.toys import Linear, random_images, same_results


class Cramped(Linear):
    def __init__(self, room):
        super().__init__()
        self.room = room

    def forward(self, x):
        scores = super().forward(x)
        if len(x) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return scores


def test_the_batch_shrinks_when_memory_runs_out():
    model, images = Cramped(room=3), random_images(20)
    result = ea.attack(model, images, budget=60)
    assert same_results(result, ea.attack(Linear(), images, budget=60))
    assert result.overhead == {"out of memory": 19 + 9 + 4}
    assert result.queries.sum() + 32 == model.received


def test_no_room_for_one_image_is_an_error():
    with pytest.raises(ea.ModelError, match="out of memory"):
        ea.attack(Cramped(room=0), random_images())


@pytest.mark.parametrize("most", [25, 45, 70])
def test_failed_calls_count_towards_max_queries(most):
    model = Cramped(room=3)
    result = ea.attack(model, random_images(20), max_queries=most)
    assert result.queries.sum() + sum(result.overhead.values()) == model.received <= most


def test_a_population_larger_than_the_budget():
    model = Linear()
    ea.attack(model, random_images(1), None, ea.Pixel.paper(), budget=37)
    assert 36 <= model.received <= 37


def test_queries_are_batched_across_images():
    model = Linear()
    result = ea.attack(model, random_images(40), budget=100)
    assert len(model.calls) < 150 and result.queries.sum() > 1000


def test_a_gpus_batches_keep_to_a_few_sizes_and_change_no_answer(monkeypatch):
    sizes = BatchSizes()
    cuts = {count: sizes.pieces(count) for count in range(1, 4097)}
    assert all(sum(pieces) == count and len(pieces) <= 3 for count, pieces in cuts.items())
    assert len({size for pieces in cuts.values() for size in pieces}) == 46
    assert [sizes.pieces(273) for _ in range(9)][-3:] == [[256, 16, 1], [273], [273]]

    run = partial(ea.attack, images=random_images(300), budget=20, device="cpu")
    for method in (ea.Pixel(2), ea.PGD(2 / 255, 5)):
        model, whole = Cramped(room=100), run(Linear(), method=method)
        with monkeypatch.context() as patched:
            patched.setattr(Session, "pieces", staticmethod(BatchSizes().pieces))
            cut = run(model, method=method)
        assert same_results(cut, whole) and cut.summary()["total_queries"] == model.received


def test_the_default_batch_follows_from_a_rule():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert [default_batch_size((3, side, side), cpu) for side in (32, 224)] == [64, 4]
    assert [default_batch_size((3, side, side), gpu) for side in (32, 224)] == [16384, 256]


class Counted(nn.Module):
    """For 32x32 images, of which 64 go into a first call."""

    def __init__(self, width, most=None):
        super().__init__()
        torch.manual_seed(0)
        stride = 1 if width > 4 else 4
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 1, stride), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )
        self.calls, self.most = [], most

    def forward(self, x):
        self.calls.append(len(x))
        if len(x) > (self.most or len(x)):
            raise ValueError("too many images")
        return self.layers(x)


def attack_in_one_unit(model, **options):
    images = torch.rand(700, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return ea.attack(
        model, images.mul(255).byte(), budget=4, unit_size=700, device="cpu", **options
    )


def test_a_light_network_gets_larger_batches_and_the_same_results(tmp_path):
    light, heavy, told = Counted(4), Counted(64), Counted(4)
    result = attack_in_one_unit(light, out=tmp_path)
    assert max(light.calls) == result.settings["batch_size"] == 512
    assert ea.load_result(tmp_path).settings == result.settings
    assert attack_in_one_unit(light, out=tmp_path).settings == result.settings
    assert same_results(result, attack_in_one_unit(told, batch_size=64)) and max(told.calls) == 64
    assert attack_in_one_unit(heavy).settings["batch_size"] == max(heavy.calls) == 64


def test_a_function_keeps_the_first_batch_size_since_its_work_is_unknown():
    model = Counted(4)
    attack_in_one_unit(lambda images: model(images))
    assert max(model.calls) == 64


def test_a_network_that_refuses_larger_batches_goes_back_to_the_first_size():
    model = Counted(4, most=64)
    result = attack_in_one_unit(model)
    assert result.overhead == {"larger batch refused": 512}
    assert result.summary()["total_queries"] == sum(model.calls)
    assert same_results(result, attack_in_one_unit(Counted(4)))


@given(
    method=st.sampled_from(
        [ea.Pixel(2), ea.Pixel(1, "de", 9), ea.Linf(), ea.L2(), ea.Patch(2), ea.LBFGS()]
    ),
    budget=st.integers(1, 40),
    most=st.integers(1, 150),
    unit_size=st.integers(1, 6),
    confidence=st.sampled_from([None, 0.9]),
)
def test_no_mix_of_limits_is_ever_overspent(method, budget, most, unit_size, confidence):
    model = Linear()
    result = ea.attack(
        model,
        random_images(5),
        None,
        method,
        budget,
        max_queries=most,
        unit_size=unit_size,
        confidence=confidence,
    )
    assert result.queries.max() <= budget and result.queries.sum() == model.received <= most
