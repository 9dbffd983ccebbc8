"""Runs model workers: launchers for this machine, Slurm and Ray, torchrun, and the worker."""
