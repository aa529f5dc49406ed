"""Stable-Baselines3's PPO with the options of a control-ppo run, which bench_mujoco passes as JSON.

It imports nothing of rlx, so that PyTorch can live in an environment of its own.
"""

import json
import sys
import time

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def main() -> None:
    run = json.loads(sys.argv[1])
    torch.set_num_threads(1)  # More only slow down networks this small.
    copies = make_vec_env(run["env"].removeprefix("gymnasium:"), run["envs"], run["seed"])
    moves = run["envs"] * run["rollout_steps"]
    model = PPO(
        "MlpPolicy",
        VecNormalize(copies, gamma=run["gamma"]),
        learning_rate=lambda share_left: run["lr"] * share_left,
        n_steps=run["rollout_steps"],
        batch_size=moves // run["minibatches"],
        n_epochs=run["epochs"],
        gamma=run["gamma"],
        gae_lambda=run["lam"],
        clip_range=run["clip"],
        ent_coef=run["entropy_coef"],
        vf_coef=run["value_coef"] / 2,  # rlx halves the squared error.
        max_grad_norm=run["max_grad_norm"],
        policy_kwargs={"net_arch": run["hidden"]},
        seed=run["seed"],
        device="cpu",
    )
    began = time.perf_counter()
    model.learn(run["steps"] * moves)
    seconds = (time.perf_counter() - began) / run["steps"]
    print(json.dumps({"s_per_step": seconds, "return": float(np.mean([x["r"] for x in model.ep_info_buffer]))}))


if __name__ == "__main__":
    main()
