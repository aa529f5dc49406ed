"""`model.trainer`: gradient steps on any loss of a batch's log-probabilities.

The loss and its gradient in `logp` are computed outside the compiled program, which only pulls that gradient back to
the weights. So a new function, or a new value in its closure, is neither compiled again nor missed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath

from rlx.api import layers, prompt_records, provenance
from rlx.api.catalog import ALGORITHMS
from rlx.api.policy import IN_A_PASS, Pass, Policy
from rlx.api.setup import TrainOptions
from rlx.config.schema import function_name, parse_one
from rlx.data.held_out import PromptRecord
from rlx.data.prompts import PromptFormat
from rlx.errors import Diverged, RunFailed, UserError, explaining
from rlx.generation.sampler import Drawn
from rlx.io import storage
from rlx.io.console import Display
from rlx.models.base import LanguageModel, Sequences
from rlx.models.logprobs import Head, logprob_head
from rlx.models.network import Params
from rlx.models.source import ModelSource
from rlx.parallel import devices, hosts
from rlx.parallel.memory import explaining_out_of_memory
from rlx.runs.checkpoints import Checkpoints
from rlx.runs.folder import CONFIG, MODEL, PROMPTS, RunFolder
from rlx.runs.saved import OWN_LOOP
from rlx.runs.stored import copy_code, write_config
from rlx.supervised.options import PreferenceOptions
from rlx.training.method import RunOptions
from rlx.training.optimizer import Optimizer
from rlx.training.update import TrainState, update


class Trainer:
    """What `model.trainer` returns. It holds the optimizer's state, and the model holds the weights."""

    def __init__(
        self,
        policy: Policy,
        saver: "Saver",
        optimizer: optax.GradientTransformation,
        microbatches: int | None,
        gradient_checkpointing: bool | None,
    ) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise UserError(f"give an optax optimizer, such as optax.adamw(1e-4), not {optimizer!r:.60}")
        if policy.is_sharded:
            raise UserError("only rlx.train can train sharded weights: use it, or load with shard_weights=False")
        self._policy, self._saver = policy, saver
        self._microbatches = parse_one(TrainOptions, "microbatches", microbatches)
        self._recomputes = parse_one(TrainOptions, "gradient_checkpointing", gradient_checkpointing)
        as_given = Optimizer(None, None, None, None, max_grad_norm=None, schedule="constant", custom=optimizer)
        self._compile = functools.cache(lambda plan: _compile_descent(plan, as_given))
        with explaining_out_of_memory(IN_A_PASS):
            self._optimizer_state = devices.compile_step(as_given.init)(policy.placed)

    def update(self, loss: Callable[..., Any], drawn: Drawn, *arrays: Any) -> dict[str, float]:
        """Take one step down the gradient of the scalar `loss(logp, *arrays)`, and return "loss" and "grad_norm".

        `logp` is `model.token_logprobs(drawn)`, for the whole batch. If the loss or its gradient is not finite, this
        raises RunFailed and leaves the weights and the optimizer as they were.
        """
        if not callable(loss):
            raise UserError(f"the loss must be a function of (logp, *arrays), not {loss!r:.60}")
        policy = self._policy
        plan = policy.plan(drawn, self._microbatches, self._recomputes)
        value, cotangents = _loss_and_gradient(loss, policy.known_logprobs(drawn, plan), arrays)
        if not math.isfinite(value):
            raise Diverged(f"the loss {function_name(loss)} is {value}, so the weights were left unchanged")
        inputs = devices.stack_members([(policy.sequences(drawn), drawn.temperature, cotangents)])
        with explaining_out_of_memory(IN_A_PASS):
            state, norm = self._compile(plan)(TrainState(policy.placed, self._optimizer_state), *inputs)
            policy.placed, self._optimizer_state = state
            grad_norm = devices.member(norm, 0).item()
        if not math.isfinite(grad_norm):
            raise Diverged(f"the gradient of {function_name(loss)} is not finite, so the weights were left unchanged")
        self._saver.count_update(drawn.generation.form, drawn.prompt_keys.tolist())
        return {"loss": value, "grad_norm": grad_norm}

    def save(self, path: epath.PathLike) -> epath.Path:
        """Write the model as a run folder, to a new or empty folder or one that this model was saved to before."""
        return self._saver.save(path, self._policy.source, self._policy.on_host())


def _loss_and_gradient(loss: Callable[..., Any], logp: np.ndarray, arrays: tuple[Any, ...]) -> tuple[float, jax.Array]:
    def scalar_loss(logp: jax.Array) -> jax.Array:
        value = loss(logp, *arrays)
        if not isinstance(value, jax.Array):
            raise UserError(f"the loss {function_name(loss)} must return a JAX scalar, not a {type(value).__name__}")
        if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            found = f"{value.dtype}{list(value.shape)}"
            raise UserError(f"the loss {function_name(loss)} must return a floating-point scalar, not {found}")
        return value

    value, cotangents = jax.value_and_grad(scalar_loss)(jnp.asarray(logp))
    return float(value), cotangents


def _compile_descent(plan: Pass, optimizer: Optimizer) -> Callable[..., tuple[TrainState, jax.Array]]:
    def descend(state: TrainState, batch: Sequences, temperature: Any, cotangents: Any) -> tuple[TrainState, jax.Array]:
        def bind(params: Params) -> tuple[LanguageModel, Head]:
            model = plan.network.bind(params)
            return model, logprob_head(model, temperature)

        def linear_loss(logp: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            """Return a loss that has the user's gradient at any `logp`, so that any will do as `known`."""
            return jnp.sum(cotangents * logp), {}

        known, step = jnp.zeros_like(cotangents), jnp.int32(0)  # An optax schedule counts its own steps.
        new = update(linear_loss, bind, state, batch, optimizer, step, microbatches=plan.microbatches, known=known)
        norm = new.metrics["grad_norm"]
        return jax.tree.map(functools.partial(jnp.where, jnp.isfinite(norm)), new.state, state), norm

    return devices.compile_step(descend, donate=0)


class Saver:
    """A model's history: where it came from, how it was trained since, and which folders are its own."""

    def __init__(self, name: str | None, step: int | None, run: Mapping[str, Any]) -> None:
        self._config = {"algorithm": OWN_LOOP, "model": provenance.recorded("model", name)} | _problem_options(run)
        self._updates, self._folders = 0, set[epath.Path]()
        self._name, self._trained = name if run else None, set[int]()
        if name is not None and run.get("algorithm") == OWN_LOOP:  # The same loop goes on.
            self._config["model"], self._updates = run.get("model"), step or 0
            self._folders.add(storage.absolute(name))

    def record(self, display: Display) -> PromptRecord:
        """Return the record of the prompts that the model has met, as far as it is known."""
        loaded = prompt_records.known_record(self._name, display)
        return dataclasses.replace(loaded, trained=loaded.trained | self._trained)

    def count_update(self, form: PromptFormat, prompt_keys: Iterable[int]) -> None:
        """Note an update, whose prompt format becomes the saved model's default."""
        self._updates += 1
        self._trained.update(prompt_keys)
        self._config |= {"chat": form.chat, "system_prompt": form.system_prompt, "prompt_template": form.template}
        self._config |= {"chat_template_kwargs": form.variables}

    def save(self, path: epath.PathLike, source: ModelSource, params: Params) -> epath.Path:
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(params)):
            raise RunFailed("the weights are not finite, so they were not saved")
        folder = RunFolder(path)
        hosts.on_writer(lambda: self._write(folder, source, params))
        return folder.path

    def _write(self, folder: RunFolder, source: ModelSource, params: Params) -> None:
        self._require_free(folder)  # Before the claim, which leaves its lock file.
        with folder.claim():
            self._require_free(folder)
            self._folders.add(storage.absolute(folder.path))
            checkpoints = Checkpoints(folder)
            # A checkpoint is never replaced, so a kill leaves the earlier one whole.
            step = max([self._updates, *(step + 1 for step in checkpoints.steps())])
            with explaining(f"could not write to {folder.path}", OSError, failure=RunFailed):
                record = self.record(Display())
                write_config(folder, CONFIG, self._config)
                copy_code(folder, self._config)
                folder.write(PROMPTS, record.to_bytes())
                folder.write(MODEL, source.to_json())
                folder.write_summary({"steps": step, "start": None, "final": None, "best": None, "diverged": None})
                checkpoints.save(step, {}, {"params": params})
                checkpoints.keep_only(checkpoints.steps()[-RunOptions().keep_checkpoints :])

    def _require_free(self, folder: RunFolder) -> None:
        is_own = storage.absolute(folder.path) in self._folders and folder.read_options().get("algorithm") == OWN_LOOP
        if not is_own and set(storage.files_under(folder.path)) - {".lock"}:
            holds = "holds another run" if folder.has(CONFIG) else "is not empty"
            raise UserError(f"{folder.path} {holds}: save to a new folder")


def _problem_options(run: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out how a run was trained, such as its LoRA rank, and keep its task, rewards and prompt format.

    No user's file is read, so a model can be saved where its run's task cannot be found.
    """
    own = layers.own_options(run["algorithm"]) if run.get("algorithm") in ALGORITHMS else ()
    training = {"algorithm", *TrainOptions.model_fields, *PreferenceOptions.model_fields, *own}
    return {name: value for name, value in run.items() if name in layers.PROBLEM_OPTIONS or name not in training}
