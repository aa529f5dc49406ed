"""Film an episode in a Gymnasium environment, as a GIF."""

import io
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.control.gym.environment import GymnasiumEnv
from rlx.errors import UserError, explaining

_MAX_FRAMES_PER_SECOND = 25  # MuJoCo takes up to 125 steps a second, and browsers slow down a GIF that fast.


def film(source: GymnasiumEnv, act: Callable[[np.ndarray, int], Any], seed: int) -> tuple[bytes, float]:
    """Play one episode with `act(observation, time)`, and return its GIF, which runs in real time, and its return."""
    from PIL import Image

    env = source.make()
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        raise UserError(f"--video needs the render mode rgb_array, which {source.name} lacks")
    env.unwrapped.render_mode = "rgb_array"
    rate = env.metadata.get("render_fps") or _MAX_FRAMES_PER_SECOND
    stride, total = math.ceil(rate / _MAX_FRAMES_PER_SECOND), 0.0

    def frame() -> Any:
        with explaining(f"cannot draw {source.name} (with no display, MuJoCo needs MUJOCO_GL=egl)", Exception):
            return Image.fromarray(env.render()).quantize(method=Image.Quantize.FASTOCTREE)

    with source.blamed(), env:
        observation, frames = env.reset(seed=seed)[0], [frame()]
        for time in itertools.count():
            action = np.asarray(act(np.asarray(observation, np.float32).ravel(), time), env.action_space.dtype)
            observation, reward, terminated, truncated, _ = env.step(action[()])
            total += float(reward)
            if terminated or truncated or (time + 1) % stride == 0:
                frames.append(frame())
            if terminated or truncated:
                break
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=1000 * stride / rate, loop=0)
    return file.getvalue(), total
