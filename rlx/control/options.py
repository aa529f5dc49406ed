"""The ranges and meanings of the options that several control algorithms take."""

from typing import Annotated, Literal

from pydantic import Field

from rlx.config.schema import Size, Text

LearningRate = Annotated[float, Field(ge=0, description="The learning rate.")]
Discount = Annotated[float, Field(ge=0, le=1, description="The discount factor.")]
Lambda = Annotated[float, Field(ge=0, le=1, description="GAE's lambda: 0 trusts the critic, and 1 the returns.")]
EntropyCoef = Annotated[float, Field(ge=0, description="The weight of the entropy bonus.")]
ValueCoef = Annotated[float, Field(ge=0, description="The weight of the critic's loss.")]
MaxGradNorm = Annotated[float, Field(gt=0, description="Gradients are clipped to this global norm.")]
MaxWeight = Annotated[float, Field(gt=0, description="The largest weight of one transition in the policy's loss.")]
Temperature = Annotated[float, Field(gt=0, description="Divides the advantage: lower is greedier, and higher clones.")]
Hidden = Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(description="The widths of the hidden layers.")]
Activation = Annotated[Literal["tanh", "relu", "swish"], Field(description="The activation of the hidden layers.")]
Envs = Annotated[Size, Field(description="The copies of the environment that are stepped in parallel.")]
RolloutSteps = Annotated[Size, Field(description="The steps that each copy of the environment takes in a rollout.")]
BatchTransitions = Annotated[Size, Field(description="The batch size: the transitions in one gradient update.")]
UpdatesPerStep = Annotated[Size, Field(description="The gradient updates in a step of training.")]
ReplayTransitions = Annotated[Size, Field(description="The transitions that the replay buffer holds.")]
Minibatches = Annotated[Size, Field(description="The minibatches that a pass over the rollout is split into.")]
NormalizeObservations = Annotated[bool, Field(description="Standardise observations by their running statistics.")]
NormalizeRewards = Annotated[bool, Field(description="Divide rewards by the standard deviation of discounted returns.")]
DataFile = Annotated[
    Text | None, Field(description="An .npz file with D4RL's keys, or minari:ID. Default: generate a data set.")
]
