"""Gymnasium's environments, which run on the host. Gymnasium is imported only when a run has one."""
