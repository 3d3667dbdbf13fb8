"""Pallas kernels for GPUs and TPUs."""
