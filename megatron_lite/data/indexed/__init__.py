"""Megatron's indexed files."""
