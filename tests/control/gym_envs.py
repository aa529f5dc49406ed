"""Small Gymnasium environments. Importing this module registers them."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step count and a number drawn at the reset. Pays `pay` a step, and action `ends_on` ends it."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2, start=5)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, pay=1.0, ends_on=None, fails_after=None):
        self.pay, self.ends_on, self.fails_after, self.moves = pay, ends_on, fails_after, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.array([0, self.np_random.random()])
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.moves += 1
        if self.fails_after and self.moves > self.fails_after:
            raise RuntimeError("the simulator broke")
        self.seen = self.seen + np.array([1, 0])
        return self.seen, self.pay, bool(action == self.ends_on), False, {}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((4, 6, 3), 60 * self.seen[0], np.uint8)


class Drift(gymnasium.Env):
    """A noisy point with a Dict for its observation. Its episodes end at different times."""

    observation_space = spaces.Dict({"place": spaces.Box(-np.inf, np.inf, (1,)), "side": spaces.Discrete(2)})
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        self.place += 0.5 * action[0] + self.noise()
        return self.observe(), -abs(self.place), bool(abs(self.place) > 1.5), False, {}

    def noise(self):
        return self.np_random.normal(0, 0.1)

    def observe(self):
        return {"place": np.float32([self.place]), "side": int(self.place > 0)}


gymnasium.register("Counter-v0", f"{__name__}:Counter", max_episode_steps=3)
gymnasium.register("Drift-v0", f"{__name__}:Drift", max_episode_steps=12)
