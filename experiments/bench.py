"""Seconds for a whole GRPO step, through `rlx.train`: python -m experiments.bench WORKLOAD

A step tokenises fresh random prompts, samples every token at temperature 1, decodes to text, calls a
Python reward, and makes one AdamW update of all the weights of a Llama. There is no KL term.
Completions end early in ragged, and in loose, whose limit is generous. In tied, three groups in four have one reward.
The workloads large and half are for accelerators, and cartpole times PPO for control.
"""

import argparse
import dataclasses
import json
import time
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rlx
from experiments import bench_cartpole, bench_own_loop
from experiments.harness.workloads import WORKLOADS, Workload, peak_gigabytes, trained

LR = 1e-6
PEAK_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}  # Dense bfloat16, from NVIDIA's data sheets.


def measure(w: Workload, dtype: str, own_loop: bool = False) -> dict[str, float]:
    if own_loop:
        metrics = bench_own_loop.train(w, dtype, LR)
    else:
        with trained(w, dtype=dtype, lr=LR) as run:
            metrics = rlx.results(run)
    lengths = metrics["completions/mean_length"]
    if not (w.may_end or (lengths == w.new_tokens).all()) or not (w.tied_share or (metrics["grad_norm"] > 0).all()):
        raise RuntimeError("a step stopped sampling early or had no gradient, so it is not the workload")
    seconds, on_device = float(metrics["step_time"][2:].median()), jax.local_devices()[0].memory_stats()
    results = {
        "s_per_step": seconds,
        "mean_length": float(lengths.mean()),
        "tied_share": float(metrics["frac_reward_zero_std"].mean()),
        "first_step_s": float(metrics["step_time"][0]),
        "rss_gb": peak_gigabytes(),
        **({"device_gb": on_device["peak_bytes_in_use"] / 2**30} if on_device else {}),
    }
    if w.may_end or w.tied_share:  # Its arithmetic depends on what is sampled.
        return results
    rate = matmul_rate(dtype)
    return results | {"matmul_gflops": rate / 1e9, "matmul_share": w.flops / seconds / rate}


def matmul_rate(dtype: str) -> float:
    """The most operations a second that products of square matrices reach here, through JAX."""
    is_cpu = jax.default_backend() == "cpu"
    matrix = jax.random.normal(jax.random.key(0), (2048, 2048) if is_cpu else (8192, 8192), dtype)
    product, seconds = jax.jit(lambda x: jnp.matmul(x, x, precision="highest")), []
    for _ in range(8):
        began = time.perf_counter()
        product(matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / min(seconds) * (1 if is_cpu else jax.device_count())  # CPU devices share the cores.


def breakdown(w: Workload, dtype: str) -> dict[str, float]:
    """Seconds by phase. A trace tells the compiled programs apart, and two shorter runs split each of them."""
    whole, one_token = traced(w, dtype=dtype, lr=LR), dataclasses.replace(w, new_tokens=1)
    short, idle = traced(one_token, dtype=dtype, lr=LR), traced(one_token, dtype=dtype, optimizer=optax.set_to_zero())
    # The quickest of each, since a difference is easily lost in a machine's noise.
    sample, reward, update = (whole[name].min() for name in ("sample", "reward", "update"))
    optimizer = max(short["update"].min() - idle["update"].min(), 0.0)
    decode = (sample - short["sample"].min()) * w.new_tokens / (w.new_tokens - 1)
    return {
        "prefill": sample - decode,
        "decode": decode,
        "reward": reward,
        "forward_backward": update - optimizer,
        "optimizer": optimizer,
        "host": (whole["step"] - whole["sample"] - whole["reward"] - whole["update"]).min(),
    }


def rates(w: Workload, seconds: dict[str, float], dtype: str) -> dict[str, float]:
    """The figures that samplers and trainers publish, from a `breakdown` of a workload of fixed lengths."""
    found = {"tokens_per_s": w.prompts * w.group_size * w.new_tokens / (seconds["prefill"] + seconds["decode"])}
    if dtype == "bfloat16" and (peak := PEAK_FLOPS.get(jax.devices()[0].device_kind)):
        update = seconds["forward_backward"] + seconds["optimizer"]
        found["update_peak_share"] = 3 / 4 * w.flops / update / (peak * jax.device_count())
    return found


def traced(w: Workload, **options: Any) -> dict[str, np.ndarray]:
    """The seconds, in each traced step, of the spans that rlx marks in a profile."""
    with trained(dataclasses.replace(w, steps=5), profile=True, **options) as run:
        (file,) = run.glob("profile/**/*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    spans = defaultdict(list)
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if event.name.startswith("rlx/"):
            spans[event.name.removeprefix("rlx/")].append(event.duration_ns / 1e9)
    return {name: np.array(seconds) for name, seconds in spans.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=[*WORKLOADS, "cartpole"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--breakdown", action="store_true", help="Also give each phase's seconds, from three more runs."
    )
    parser.add_argument(
        "--tenfold", choices=["prompts", "new_tokens", "steps"], help="Take ten times as many of these."
    )
    parser.add_argument("--steps", type=int, help="In place of the workload's. The first two are not timed.")
    parser.add_argument(
        "--own-loop", action="store_true", help="Time `model.generate` and `trainer.update` in place of `rlx.train`."
    )
    arguments = parser.parse_args()
    if arguments.own_loop and arguments.breakdown:
        parser.error("--breakdown reads the profile of `rlx.train`, so it does not go with --own-loop")
    if arguments.steps is not None and arguments.steps < 3:
        parser.error("--steps must be 3 or more")
    jax.config.update("jax_enable_compilation_cache", False)  # The first step's time includes compiling.
    about = {"workload": arguments.workload, "dtype": arguments.dtype, "device": jax.devices()[0].device_kind}
    if arguments.workload == "cartpole":
        if arguments != parser.parse_args(["cartpole"]):
            parser.error("cartpole takes no options")
        for seeds in bench_cartpole.SEED_COUNTS:
            print(json.dumps(about | bench_cartpole.measure(seeds)), flush=True)
        return
    w = WORKLOADS[arguments.workload]
    w = dataclasses.replace(w, steps=arguments.steps or w.steps)
    if arguments.tenfold:
        w = dataclasses.replace(w, **{arguments.tenfold: 10 * getattr(w, arguments.tenfold)})
        about["tenfold"] = arguments.tenfold
    about |= {"own_loop": True} if arguments.own_loop else {}
    about |= measure(w, arguments.dtype, arguments.own_loop)
    if arguments.breakdown:
        about["breakdown_s"] = seconds = breakdown(w, arguments.dtype)
        about |= {} if w.may_end or w.tied_share else rates(w, seconds, arguments.dtype)
    print(json.dumps(about))


if __name__ == "__main__":
    main()
