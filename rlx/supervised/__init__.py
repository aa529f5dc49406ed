"""Learning from demonstrations, which gives a built-in model its warm start."""
