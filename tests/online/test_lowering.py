"""With no accelerator here, the nearest check: a whole step lowers for one, with that accelerator's own kernels."""

import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from experiments import bench_memory
from rlx.api import jobs
from rlx.io.console import Display
from rlx.models import fused_attention
from rlx.runs.folder import RunFolder
from rlx.training.method import Shared
from tests.simulated import on_devices

pytestmark = pytest.mark.slow

KERNELS = {"cuda": {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}, "tpu": {"tpu_custom_call"}}


def pretend(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu", "tpu": "tpu"}[platform])
    monkeypatch.setattr(fused_attention, "has_cudnn", lambda: platform == "cuda")
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)


def lowered(function, platform, *arguments):
    """`jax.export` refuses a host callback, and any custom call that it does not know and is not told of."""
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in KERNELS[platform]]
    return jax.export.export(function, platforms=[platform], disabled_checks=allowed)(*arguments).mlir_module()


def custom_calls(text):
    return set(re.findall(r'custom_call @"?([\w$.]+)', text))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize(
    ("platform", "algorithm", "members", "layers", "experts"),
    [
        *[("cuda", "grpo", 2, 5, 0), ("cuda", "ppo", 1, 1, 0), ("tpu", "grpo", 2, 1, 0), ("tpu", "ppo", 1, 5, 0)],
        *[("cuda", "grpo", 1, 5, 16), ("tpu", "grpo", 2, 1, 16)],
    ],
)
def test_a_bfloat16_step_lowers(platform, algorithm, members, layers, experts, monkeypatch, tmp_path):
    pretend(platform, monkeypatch)
    options = {"task": "grid", "difficulty": 3, "max_new_tokens": 256, "warm_start_steps": 0, "microbatches": 2}
    options |= {"layers": layers, "width": 128, "heads": 2}
    options |= {"experts": experts, "routing_replay": True} if experts else {}
    learner = jobs.prepare(algorithm, options, None, RunFolder(tmp_path), False, Display(True), Shared()).setup.learner
    frozen, state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((members, *x.shape), x.dtype), learner.shapes())
    ids, count = np.zeros((1, 4, 16), np.int32), np.ones(1, np.int32)
    arguments = (learner.stacked_settings, frozen, state, learner._prompt_table, ids, count)

    step = jax.jit(learner.step.repeat, donate_argnums=2)
    text = lowered(step, platform, *arguments)
    assert "xbf16>" in text
    assert KERNELS[platform] <= custom_calls(text)
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)|@\w*callback", text)

    # The step gives up the whole state, and has an output of the same shape for each of its arrays.
    jaxpr, leaves = step.trace(*arguments).jaxpr.jaxpr, len(jax.tree.leaves(state))
    assert sum(sum(equation.params.get("donated_invars", ())) for equation in jaxpr.eqns) == leaves
    assert text.count("tf.aliasing_output") == leaves

    # A TPU's kernel compiler refuses float32 precision, which a step asks for, on bfloat16 factors.
    kernels = [equation.params["jaxpr"] for equation in equations(jaxpr) if equation.primitive.name == "pallas_call"]
    products = [x for kernel in kernels for x in equations(kernel) if x.primitive.name == "dot_general"]
    of_bfloat16 = [x.params["precision"] for x in products if any(y.aval.dtype == jnp.bfloat16 for y in x.invars)]
    assert bool(of_bfloat16) == (platform == "tpu")
    assert not any("HIGHEST" in str(precision) for precision in of_bfloat16)


def lowered_8b(platform):
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend(platform, monkeypatch)
        monkeypatch.setattr("rlx.parallel.devices.memory_bytes", lambda: 80 * 2**30)
        learner = bench_memory.abstract_run("8b").learner
        programs = bench_memory.step_programs(learner)
        texts = {name: lowered(program, platform, *arguments) for name, (program, arguments) in programs.items()}
    return learner.step.updater.network.size, texts


@pytest.mark.parametrize("platform", KERNELS)
def test_a_step_of_8b_weights_and_2048_new_tokens_lowers_for_8_devices_which_choose_to_shard(platform):
    size, texts = on_devices(8, lowered_8b, platform)
    assert size == 8_030_261_248  # As on Llama 3 8B's model card.
    assert KERNELS[platform] <= custom_calls(texts["update"])
    assert "reduce_scatter" in texts["update"]
    for text in texts.values():
        assert "mhlo.num_partitions = 8" in text
        # One layer's fused gate and up matrices are gathered in bfloat16, and the stack of them is never whole.
        assert re.search(rf"all_gather.*-> tensor<8x(1x)?{4096 * 2 * 14_336 // 8}xbf16>", text)
        assert not re.search(r"tensor<(1x)?32x4096x28672x", text)


def test_cudnn_lowers_for_members_that_share_their_lengths(monkeypatch):
    pretend("cuda", monkeypatch)

    def total(x, lengths):
        return (x * fused_attention.cudnn_attention(x, x, x, key_value_seq_lengths=lengths, is_causal=True)).sum()

    members = jax.jit(jax.vmap(jax.grad(total), in_axes=(0, None)))
    text = lowered(members, "cuda", np.zeros((2, 3, 64, 1, 64), jnp.bfloat16), np.ones(3, np.int32))
    assert KERNELS["cuda"] <= custom_calls(text)
