"""DEAP's own operators at each step that takes them."""

import random
from functools import partial

import pytest
import torch
from deap import tools

import evo_attack as ea
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results

IMAGES = random_images(12)
DE = ea.Pixel(2, "de", 10)
WIDE, NARROW = ({"low": 0, "up": up, "eta": 3, "indpb": 0.4} for up in (255, 1))


def registering(step, operator, **settings):
    return lambda toolbox: toolbox.register(step, operator, **settings)


@pytest.mark.parametrize(
    ("method", "step", "operator", "settings"),
    [
        (DE, "mutate", tools.mutGaussian, {"mu": 0, "sigma": 30, "indpb": 0.4}),
        (DE, "mutate", tools.mutPolynomialBounded, WIDE),
        (DE, "mate", tools.cxTwoPoint, {}),
        (DE, "mate", tools.cxBlend, {"alpha": 0.3}),
        (DE, "select", tools.selTournament, {"tournsize": 3}),
        (DE, "select", tools.selRoulette, {}),
        (ea.Pixel(3), "mutate", tools.mutUniformInt, {"low": 0, "up": 255, "indpb": 0.2}),
        (
            ea.Pixel(3, shrink=True),
            "mutate",
            tools.mutGaussian,
            {"mu": 0, "sigma": 2, "indpb": 0.4},
        ),
        (ea.Linf(), "mutate", tools.mutPolynomialBounded, NARROW),
        (ea.L2(), "mutate", tools.mutGaussian, {"mu": 0, "sigma": 0.1, "indpb": 0.5}),
        (ea.Patch(2), "mutate", tools.mutShuffleIndexes, {"indpb": 0.3}),
        (ea.Patch(2), "move", tools.mutPolynomialBounded, NARROW),
    ],
)
def test_an_attack_uses_the_operator_and_a_seed_still_fixes_it(method, step, operator, settings):
    run, state = partial(ea.attack, Linear(), IMAGES, None, method, 150), random.getstate()
    result = run(customise=registering(step, operator, **settings))
    assert result.success.any() and not same_results(result, run())
    assert same_results(result, run(customise=registering(step, operator, **settings)))
    assert random.getstate() == state


@pytest.mark.parametrize("encoding", [ea.Direct(), ea.CPPN(children=8)], ids=str)
@pytest.mark.parametrize(
    ("step", "operator", "settings"),
    [
        ("mutate", tools.mutGaussian, {"mu": 0, "sigma": 50, "indpb": 0.1}),
        ("mutate", tools.mutPolynomialBounded, WIDE | {"low": -10, "indpb": 0.1}),
        ("mate", tools.cxTwoPoint, {}),
        ("select", tools.selTournament, {"tournsize": 2}),
        ("select", tools.selBest, {}),
    ],
)
def test_fooling_gains_with_the_operator(encoding, step, operator, settings):
    run = partial(ea.fool, Linear(), SHAPE, encoding, 500)
    fooled = run(customise=registering(step, operator, **settings))
    assert fooled.history[-1]["median"] > fooled.history[0]["median"]
    assert not torch.equal(fooled.images, run().images)


def test_selection_keeps_the_fittest_of_parents_and_children():
    def watch(toolbox):
        toolbox.register("select", tools.selBest)
        boxes.append(toolbox)

    boxes = []
    ea.attack(Linear(), IMAGES, None, DE, 5, customise=watch)
    genes, fitness = (
        torch.arange(6.0).view(2, 1, 3, 1),
        torch.tensor([[[-5, -1, -torch.inf]], [[-2, -9, 4]]]),
    )
    kept, values = boxes[0].select(genes[0], fitness[0], genes[1], fitness[1])
    assert kept.flatten().tolist() == [5, 1, 3] and values.tolist() == [[4, -1, -2]]


def test_a_users_operator_and_decorator_in_deaps_style():
    def grey(mutate):
        def decorated(individual, **settings):
            (child,) = mutate(individual, **settings)
            child[:] = [77.4] * len(child)
            return (child,)

        return decorated

    def decorating(toolbox):
        toolbox.register("mutate", tools.mutFlipBit, indpb=0.5)
        toolbox.decorate("mutate", grey)

    marked = ea.deap_operator(grey(lambda individual: (individual,)))
    for customise in (decorating, registering("mutate", marked)):
        model, seen = Linear(), []
        model.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0] * 255))
        ea.fool(model, SHAPE, generations=2, customise=customise)
        assert (seen[1].round() == 77).all()


@pytest.mark.parametrize(
    ("method", "customise", "message"),
    [
        (
            ea.Pixel(1),
            registering("mutate", print),
            "never calls 'mutate'. It calls: .*render, draw",
        ),
        (ea.Linf(), registering("select", tools.selBest), "It calls: .*render, mutate"),
        (ea.PGD(), registering("map", map), "never calls 'map'"),
        (ea.L2(), lambda toolbox: toolbox.decorate("mate", print), "never calls 'mate'"),
        (ea.L2(), lambda toolbox: setattr(toolbox, "mate", print), "never calls 'mate'"),
        (ea.L2(), lambda toolbox: toolbox.unregister("mutate"), "cannot do without mutate"),
        (DE, registering("initialise", tools.initRepeat), "can serve as: mutate, mate, select"),
        (DE, registering("mutate", tools.cxTwoPoint), "registered as mutate failed"),
        (DE, registering("mutate", tools.mutPolynomialBounded, **NARROW), "given 10 values"),
    ],
)
def test_an_operator_that_would_not_work_is_an_error(method, customise, message):
    with pytest.raises(ea.InputError, match=message):
        ea.attack(Linear(), IMAGES, None, method, 60, customise=customise)
