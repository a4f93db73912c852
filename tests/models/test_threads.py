import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import Linear, convolutional, random_images, same_results

IMAGES = random_images()


def test_a_second_run_on_a_module_is_refused_and_the_first_is_unharmed():
    network, refusals = convolutional().train(), []
    expected = ea.attack(network, IMAGES, None, ea.Linf(), 20)

    def intrude(_):
        for model in (network, lambda x: network(x), torch.nn.Sequential(network)):
            refusals.append(pool.submit(ea.attack, model, IMAGES).exception())

    with ThreadPoolExecutor(1) as pool:
        assert same_results(
            ea.attack(network, IMAGES, None, ea.Linf(), 20, progress=intrude), expected
        )
        assert refusals and all("Another thread" in str(error) for error in refusals)
        assert same_results(
            pool.submit(ea.attack, network, IMAGES, None, ea.Linf(), 20).result(), expected
        )
    assert network.training and network[0].weight.is_contiguous()


def test_overlapping_runs_on_two_models_are_both_right():
    def run(seed, **options):
        return ea.attack(Linear(), IMAGES, None, ea.L2(0.3, "cma"), 90, seed, **options)

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def first():
        try:
            return run(0, progress=lambda _: (first_in.set(), second_in.wait(30)))
        finally:
            first_out.set()

    def second():
        first_in.wait(30)
        return run(1, progress=lambda _: (second_in.set(), first_out.wait(30)))

    first_in, second_in, first_out = (threading.Event() for _ in range(3))
    before = generators()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(first), pool.submit(second)]
    assert generators() == before
    assert all(same_results(future.result(), run(seed)) for seed, future in enumerate(futures))


@pytest.mark.parametrize("threads", [1, 4])
def test_a_model_may_be_called_from_any_thread_or_within_a_run(threads):
    network = convolutional().train()
    model, storage = ea.load_model(network), network[0].weight.data_ptr()
    with ThreadPoolExecutor(threads) as pool:
        answers = list(pool.map(model, [IMAGES] * 20))
    assert all(torch.equal(answer, answers[0]) for answer in answers)
    ea.attack(lambda x: model(x), IMAGES, budget=9)
    assert network.training and network[0].weight.data_ptr() == storage
