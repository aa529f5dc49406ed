"""`rlx.Model`: a language model to sample from, to evaluate, and to train in a loop of one's own."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from etils import epath

from rlx.api import layers, model_choice
from rlx.api.catalog import task_from
from rlx.api.eval_table import check_table
from rlx.api.evaluate import EvalRequest, evaluate_pairs, evaluate_samples
from rlx.api.policy import Policy, shards_when_loaded
from rlx.api.reward_models import open_reward
from rlx.api.rewards import build_rewards
from rlx.api.setup import TrainOptions
from rlx.api.trainer import Saver, Trainer
from rlx.config.schema import DERIVED, Count, Size, Values, flag, merged, parse, parse_one, require_known
from rlx.data.comparisons import has_comparisons
from rlx.data.formats.memory import holding_rows
from rlx.data.held_out import Past
from rlx.data.messages import is_messages, normalized
from rlx.data.rows import Row
from rlx.data.sources import with_sources
from rlx.errors import UserError
from rlx.generation.options import Generation, GenerationOptions
from rlx.generation.sampler import Drawn, Sample, Sampler
from rlx.generation.stopping import Stopping
from rlx.io.console import Display
from rlx.models.base import Prompts, Sequences
from rlx.models.chat import Messages
from rlx.models.logprobs import hidden_states, tempered_logits
from rlx.models.network import Network, Params
from rlx.models.own import module_source
from rlx.models.source import ModelSource
from rlx.models.tokenizer import Tokenizer
from rlx.parallel import devices, hosts
from rlx.preference.learned_reward import LearnedReward
from rlx.rewards.components import Rewards
from rlx.rewards.options import RewardOptions
from rlx.runs.record import NOTHING_SCORED
from rlx.runs.saved import SavedRun, find_run
from rlx.supervised.batches import widest_encoder
from rlx.supervised.objective import AnswerLogprobs
from rlx.supervised.options import FitOptions, PreferenceOptions, fit_schema
from rlx.supervised.scoring import compute_outputs, flatten_answers, group_by_prompt
from rlx.tasks.task import Task

Prompt = str | Messages


class SampleOptions(RewardOptions, GenerationOptions):
    seed: Count = DERIVED
    """The seed of the sample. Default: a fresh one each time."""
    best_of: Size = 1
    """The number of completions to sample, of which the one that --reward scores highest is returned."""


class Model:
    """A language model to sample from, evaluate and train. `rlx.load` opens one, and `Model(module)` wraps one's own.

    A run's model has the run's prompt format, decoding options and task as defaults.
    """

    def __init__(self, module: Any, tokenizer: Any = None) -> None:
        """Take a causal `nnx.Module` from tokens `[N, T]` to logits `[N, T, V]`. With no tokenizer it reads bytes."""
        self._start(module_source(module, tokenizer))

    @classmethod
    def open(
        cls,
        name: str,
        checkpoint: int | str | None = None,
        module: Any = None,
        shard_weights: bool | None = None,
        **keywords: Any,
    ) -> "Model":
        """Do what `rlx.load` does for a language model."""
        model = cls.__new__(cls)
        # Once, since a run that is still training moves its last and best checkpoints.
        run = find_run(name)
        step = run.step(checkpoint) if run else None
        model._start(model_choice.open_in_shape(name, step if run else checkpoint, module, keywords), name, run, step)
        model._is_sharded = shards_when_loaded(model._source, shard_weights)
        if model._run and not model._is_reward_model:
            _ = model._policy.placed  # Now, since a later save may delete this checkpoint.
        return model

    def _start(
        self, source: ModelSource, name: str | None = None, run: SavedRun | None = None, step: int | None = None
    ) -> None:
        devices.use_compilation_cache()
        self._source, self._name, self._saved, self._step = source, name, run, step
        # The compute dtype belongs to the machine that the run was on.
        self._run = {key: x for key, x in (run.options if run else {}).items() if key != "dtype"}
        self._is_reward_model, self._is_sharded = bool(run and run.is_reward_model), False
        self._saver, self._stoppings = Saver(name, step, self._run), dict[tuple[str, ...], Stopping]()

    @property
    def params(self) -> Params:
        """A copy of the present weights, as nested dicts of arrays. Assign such a tree to change them."""
        return self._policy.on_device()

    @params.setter
    def params(self, params: Params) -> None:
        self._policy.assign(params)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._source.tokenizer

    @property
    def source(self) -> ModelSource:
        """The model as a run starts from it. Its `read_params` copies the present weights to the host."""
        return dataclasses.replace(self._source, read_params=self._policy.on_host)

    @property
    def run_options(self) -> dict[str, Any]:
        """The options of the run that the model was loaded from, which are its defaults. Otherwise empty."""
        return dict(self._run)

    @property
    def step(self) -> int | None:
        """The step of the run whose weights these are. None for any other model, and once the weights have changed."""
        return None if not self._is_reward_model and self._policy.has_changed else self._step

    @property
    def past(self) -> Past:
        """The prompts that the model was trained on, and those that its runs held out."""
        return self._saver.record(Display()).inherited

    def generate(
        self, prompts: Iterable[Prompt], *, group_size: int = 1, seed: int | None = None, **options: Any
    ) -> Drawn:
        """Sample `group_size` completions of each prompt, afresh unless `seed` is given.

        The options are `max_new_tokens`, `temperature`, `top_p`, `stop`, `chat`, `system_prompt`, `prompt_template`,
        `chat_template_kwargs` and `dtype`, as for `rlx sample`.
        """
        require_known(options, GenerationOptions)
        rows, group_size = _rows(prompts), parse_one(TrainOptions, "group_size", group_size)
        parsed = parse(GenerationOptions, self._over_defaults({**options, "seed": seed}))
        return self._policy.generate(self._generation(parsed), rows, group_size, parsed.seed)

    def token_logprobs(self, drawn: Drawn) -> np.ndarray:
        """Compute `[B, G, T]` log-probabilities of `drawn`'s tokens under the present weights, at its temperature.

        They are 0 where its mask is not set. It may come from another model with the same vocabulary.
        """
        return self._policy.token_logprobs(drawn, self._policy.plan(drawn))

    def trainer(
        self,
        optimizer: optax.GradientTransformation,
        *,
        microbatches: int | None = None,
        gradient_checkpointing: bool | None = None,
    ) -> Trainer:
        """Make a trainer of this model's weights. The two options change only memory and speed, and default to fit."""
        return Trainer(self._policy, self._saver, optimizer, microbatches, gradient_checkpointing)

    def sample(self, prompt: Prompt, **options: Any) -> Sample:
        """Sample one completion of a text or chat, afresh unless `seed` is given. Takes the options of `rlx sample`."""
        require_known(options, SampleOptions)
        parsed = parse(SampleOptions, self._over_defaults(options))
        generation, row = self._generation(parsed), _row(prompt)
        rewards = _choosing_reward(parsed, options, self._run, row)
        prompts = generation.prompts([row], None, "given", Display(quiet=True))
        prompts.longest = generation.bucket(prompts.longest)
        (group,) = Sampler(generation, self._policy.placed).groups(prompts, parsed.best_of, parsed.seed)
        if rewards is None:
            return group[0]
        rewards = dataclasses.replace(rewards, render=generation.render)
        drawn = ([x.completion for x in group], [x.token_ids for x in group])
        scores = rewards.score([row] * len(group), ["the prompt"] * len(group), *drawn)[:, rewards.correct_index]
        if np.isnan(scores).all():
            raise UserError(NOTHING_SCORED)
        return group[np.nan_to_num(scores, nan=-np.inf).argmax()]

    def logprobs(self, prompts: Sequence[Any], completions: Sequence[Any]) -> np.ndarray:
        """Compute the log-probability of each completion and its end token, after the prompt at the same index."""
        options = parse(FitOptions, self._run)
        encoder = widest_encoder(options, self._source, always_opens=False)
        examples = group_by_prompt([{"prompt": prompt} for prompt in prompts], completions, encoder)
        found = compute_outputs(AnswerLogprobs(), Network(self._source.architecture), self.params, encoder, examples)
        return flatten_answers(found["logps"], examples)

    def reward(self, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
        """Return a reward model's centred score of each completion, as a reward function in TRL's convention."""
        return self._reward(prompts, completions, **columns)

    @holding_rows()
    def evaluate(self, *, out: epath.PathLike | None = None, quiet: bool = False, **options: Any) -> dict[str, Any]:
        """Score the model on every row of `data`, or on a task's held-out prompts, with the options of `rlx eval`.

        `out` is a new JSONL file, which gets a line for each completion or comparison.
        """
        check_table(out)
        given = with_sources(merged(options))
        if "data" in given and "eval_split" in given:
            raise UserError("--data scores every row of that file, so --eval-split has nothing to choose")
        if "hindsight_template" in given:
            raise UserError("--hindsight-template is for training: an evaluation has no hindsight")
        with Display(quiet) as display:
            request = EvalRequest(self._saved, self._run, given, self._saver.record(display).inherited, display, out)
            if self._step is not None and self._is_scored_on_pairs(given):
                changed = self._policy.on_host() if self.step is None else None
                results = evaluate_pairs(self._source, self._step, request, changed, self._is_sharded)
            else:
                results = evaluate_samples(self._policy, request)
        return results if self.step is None else {"step": self.step} | results

    def logits(self, token_ids: list[int]) -> np.ndarray:
        """Compute float32 logits `[len(token_ids), vocabulary]`. Row t is for the token that follows token t."""
        architecture = self._source.architecture
        if not 0 < len(token_ids) <= architecture.context or not all(
            0 <= t < architecture.vocab_size for t in token_ids
        ):
            raise UserError(f"give 1 to {architecture.context} token ids, each below {architecture.vocab_size}")

        def forward(params: Params, first: Prompts, rest: jax.Array) -> jax.Array:
            model = Network(architecture).bind(params)
            return tempered_logits(
                hidden_states(model, Sequences(first, rest, rest >= 0))[0, 0], model.output_matrix(), 1.0
            )

        inputs = (Prompts.pad([token_ids[:1]], 1), np.array([[[*token_ids[1:], 0]]]))
        return devices.member(devices.compile_step(forward)(self._policy.placed, *devices.stack_members([inputs])), 0)

    def _over_defaults(self, options: Values) -> Values:
        fresh = hosts.on_writer(lambda: secrets.randbits(31))
        return layers.override({"chat": False, **self._run, "seed": fresh}, options)

    def _generation(self, options: GenerationOptions) -> Generation:
        stops = tuple(options.stop)  # Their automaton takes a pass over the vocabulary, so it is built once.
        generation = Generation.resolve(options, self._source, self._stoppings.get(stops))
        self._stoppings[stops] = generation.stopping
        return generation

    def _is_scored_on_pairs(self, given: Values) -> bool:
        if self._is_reward_model:
            return True
        source = given.get("data", self._run.get("data"))
        is_sampled = fit_schema(self._run) is not PreferenceOptions or not source or given.keys() & {"reward", "task"}
        return not is_sampled and ("data" not in given or has_comparisons(os.fspath(given["data"])))

    @functools.cached_property
    def _reward(self) -> LearnedReward:
        if self._saved is None:
            raise UserError(f"{self._name or 'this model'} is not the run folder of a reward model")
        return open_reward(self._saved, self._step, getattr(self._source.architecture, "module", None))

    @functools.cached_property
    def _policy(self) -> Policy:
        if self._saved is not None:
            self._saved.require_policy()
        return Policy(self._source, self._is_sharded)


def _row(prompt: Any) -> Row:
    return dict.fromkeys(("prompt", "question"), normalized(prompt, "a prompt"))


def _rows(prompts: Iterable[Prompt]) -> list[Row]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) or is_messages(_row(prompts)["prompt"]):
        raise UserError("generate takes a list of prompts, each a text or a list of messages: put a lone one in [ ]")
    listed = [normalized(prompt, f"prompt {index}") for index, prompt in enumerate(prompts)]
    if not listed:
        raise UserError("generate needs at least one prompt")
    for index, prompt in enumerate(listed):
        if not (isinstance(prompt, str) or is_messages(prompt)):
            raise UserError(f"prompt {index} must be text, or a list of messages with role and content: {prompt!r:.60}")
        if not prompt:  # A prompt format or an opening token would hide this.
            raise UserError(f"prompt {index} is empty, so there is nothing to continue")
    return [_row(prompt) for prompt in listed]


def _choosing_reward(options: SampleOptions, given: Values, run: Values, row: Row) -> Rewards | None:
    """Build the rewards of best-of-n: those that are given, else the run's."""
    if options.best_of == 1:
        if unused := [name for name in RewardOptions.model_fields if given.get(name) is not None]:
            raise UserError(f"{flag(unused[0])} chooses among several samples: give --best-of")
        return None
    chosen = parse(RewardOptions, layers.inherit(run, given))
    task = task_from(run) if run.get("task") else Task([], [])
    if not (chosen.reward or task.rewards):
        raise UserError("--best-of needs a --reward to choose by")
    rewards = build_rewards(chosen, task)
    rewards.require_columns([*row], "a prompt alone")
    return rewards
