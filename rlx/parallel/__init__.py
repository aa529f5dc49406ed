"""Devices, processes and the members of a sweep: the only package that names `pmap` or a collective."""
