"""What to train on: the built-in tasks, users' data files, and prompts made from their rows."""
