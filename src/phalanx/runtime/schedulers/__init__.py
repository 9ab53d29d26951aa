"""What Slurm, Kubernetes and torchrun say of a job, and the batch script for Slurm."""
