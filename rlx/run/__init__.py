"""Running a Learner: devices, the loop, checkpoints, logs and plots. Nothing here knows an algorithm."""
