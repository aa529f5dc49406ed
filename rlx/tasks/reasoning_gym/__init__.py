"""`--task reasoning-gym:NAME`: the tasks of the reasoning-gym library."""
