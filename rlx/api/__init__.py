"""From names and options to running Learners: `train`, `load` and `results`."""
