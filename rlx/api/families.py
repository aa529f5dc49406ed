"""Which family an algorithm belongs to."""

from collections.abc import Callable, Mapping
from typing import Any

from rlx.api import model_choice, problem, user_code
from rlx.api.catalog import ALGORITHMS
from rlx.api.control_setup import CONTROL
from rlx.api.family import NOT_OPTIONS, Family
from rlx.api.fit_setup import PREFERENCE, SUPERVISED
from rlx.api.options import ModelOptions, Options
from rlx.api.setup import ONLINE
from rlx.control.algorithm import Algorithm
from rlx.online.recipe import Recipe
from rlx.preference.comparing import Comparing
from rlx.supervised.objective import Objective

_BY_CLASS: dict[type, Family] = {Algorithm: CONTROL, Comparing: PREFERENCE, Objective: SUPERVISED}


def family_of(algorithm: Any) -> Family:
    """A function, which is not called yet, is taken to make a Recipe."""
    return _BY_CLASS.get(_base_of(algorithm), ONLINE)


def schemas_of(algorithm: Any, values: Mapping[str, Any]) -> tuple[type[Options], ...]:
    """A run's options: those of its family, its algorithm, its task or environment, and its model."""
    family = family_of(algorithm)
    schemas = (family.options, *family.keywords(algorithm, values))
    if not issubclass(family.options, ModelOptions):
        return *schemas, Options
    taken = [*NOT_OPTIONS, *(name for schema in schemas for name in schema.model_fields)]
    return *schemas, model_choice.keywords(model_choice.model_in(values), taken)


def maker_of(algorithm: Any) -> Callable[..., Any]:
    """The function or class whose keywords are the algorithm's options."""
    return problem.factory(algorithm, "algorithm", ALGORITHMS, _base_of(algorithm))


def _base_of(algorithm: Any) -> type:
    found = user_code.find(algorithm, "algorithm", ALGORITHMS)
    kind = found if isinstance(found, type) else type(found)
    return next((base for base in _BY_CLASS if issubclass(kind, base)), Recipe)
