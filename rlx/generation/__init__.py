"""The one sampler, for training, evaluation, `rlx sample` and `rlx label`."""
