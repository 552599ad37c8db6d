"""Megatron's checkpoints, in and out."""
