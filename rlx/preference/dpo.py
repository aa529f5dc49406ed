from typing import Annotated, Any, ClassVar, Literal

import jax
from pydantic import Field

from rlx.config.schema import Follows
from rlx.preference.comparing import Comparing
from rlx.supervised.objective import AnswerLogprobs, Outputs


class DPO(AnswerLogprobs, Comparing):
    """DPO (arXiv:2305.18290): the policy is its own reward model, so nothing is sampled.

        r(y) = beta (log pi(y) - log pi_ref(y)), with each log-probability summed over the answer's tokens
        L = -log sigmoid(r(chosen) - r(rejected))

    IPO (arXiv:2310.12036) has L = ((r(chosen) - r(rejected)) / beta - 1 / (2 beta))^2, so hard labels cannot push the
    margin without end.
    """

    needs_reference: ClassVar[bool] = True
    rates: ClassVar[tuple[float, float, float]] = (1e-4, 1e-5, 1e-6)

    beta: Annotated[float, Field(gt=0), "How strongly the policy is held to its reference.", Follows("task")] = 0.1
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5), "The share of labels that are taken to be flipped."] = 0.0
    loss_type: Annotated[Literal["sigmoid", "ipo"], "DPO's own loss, or IPO's."] = "sigmoid"

    def rewards(self, outputs: Any, reference: Any) -> Any:
        return self.beta * (outputs["logps"] - reference["logps"])

    def pair_loss(self, chosen: jax.Array, rejected: jax.Array, preference: jax.Array) -> jax.Array:
        preference = preference + self.label_smoothing * (1 - 2 * preference)
        if self.loss_type == "sigmoid":
            return super().pair_loss(chosen, rejected, preference)
        gap, aim = (chosen - rejected) / self.beta, 1 / (2 * self.beta)
        return preference * (gap - aim) ** 2 + (1 - preference) * (gap + aim) ** 2

    def logged(self, outputs: Outputs) -> Outputs:
        return outputs
