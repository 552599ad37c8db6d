"""Hugging Face and Megatron checkpoints, in and out."""
