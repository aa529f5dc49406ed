"""Sample, score, estimate, update: online RL for language models, blind to the algorithm."""
