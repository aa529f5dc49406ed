"""rlx against what transformers gave for the same weights, as recorded by make_references.py."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import rlx
from rlx.models.base import Prompts
from rlx.models.hf.weights import model_tensors
from rlx.models.logprobs import logprobs
from rlx.models.network import Network
from rlx.models.source import find_model
from tests import dense

FIXTURES = Path(__file__).parent / "fixtures"
PUBLISHED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
SMALL = ("llama", "llama3", "qwen2", "qwen3", "gpt2", "smollm3", "gemma3", "qwen3_moe")
REFERENCES = {name: json.loads((FIXTURES / f"{name}.json").read_text()) for name in (*SMALL, *PUBLISHED)}


def case(name, *rest):
    return pytest.param(name, *rest, marks=[pytest.mark.download] if name in PUBLISHED else [])


MODELS = [case(name) for name in REFERENCES]
PROMPTS = [case(name, kind) for name, reference in REFERENCES.items() for kind in reference]


def source_of(name):
    return PUBLISHED.get(name, str(FIXTURES / name))


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_transformers(name, record_property):
    with np.load(FIXTURES / f"{name}.npz") as saved:
        columns, expected = saved["columns"], saved["logits"]
    logits = rlx.load(source_of(name)).logits(REFERENCES[name]["plain"]["ids"])
    difference = float(np.abs(logits[:, columns] - expected).max())
    record_property("largest_difference", difference)
    assert difference < (1e-3 if name in PUBLISHED else 5e-5)
    np.testing.assert_array_equal(logits.argmax(-1), columns[expected.argmax(-1)])


@pytest.mark.parametrize("name", [name for name in SMALL if (FIXTURES / f"{name}_gradient.npz").exists()])
def test_the_gradient_is_that_of_transformers(name):
    source, ids = find_model(source_of(name)), REFERENCES[name]["plain"]["ids"]
    network, rest = Network(source.architecture), np.array([[ids[1:]]])
    with jax.default_matmul_precision("float32"):
        total = jax.grad(
            lambda params: logprobs(network.bind(params), Prompts.pad([ids[:1]], 1), rest, rest >= 0).sum()
        )
        gradient = jax.device_get(jax.jit(total)(source.params(seed=0)))
    with np.load(FIXTURES / f"{name}_gradient.npz") as expected:
        dense.assert_close(model_tensors(gradient, source.architecture), dict(expected))


# Each prompt compiles a sampler, and the small Llama's chat covers its plain text.
@pytest.mark.parametrize(("name", "kind"), [prompt for prompt in PROMPTS if prompt.values != ("llama", "plain")])
def test_greedy_text_is_that_of_transformers(name, kind):
    expected = REFERENCES[name][kind]
    sample = rlx.load(source_of(name)).sample(
        expected["prompt"],
        chat=kind == "chat",
        temperature=0,
        max_new_tokens=len(expected["greedy_ids"]),
        dtype="float32",
    )
    assert sample.token_ids == expected["greedy_ids"]
    assert sample.completion == expected["greedy_text"]


@pytest.mark.parametrize(("name", "kind"), PROMPTS)
def test_prompts_are_tokenised_as_by_transformers(name, kind):
    expected, tokenizer = REFERENCES[name][kind], find_model(source_of(name)).tokenizer
    text = expected["prompt"]
    if kind == "chat":
        text = tokenizer.render_chat(text)
        assert text == expected["rendered"]
    assert tokenizer.encode([text]) == [expected["ids"]]
