"""Reads what Slurm, Kubernetes and torchrun say of a job, and writes the batch script for Slurm."""
