"""The contract that every method keeps, to be run by pytest on a method of your own."""

import pytest

pytest.register_assert_rewrite("evo_attack.testing.contract")

from evo_attack.testing.contract import MethodContract  # noqa: E402

__all__ = ["MethodContract"]
