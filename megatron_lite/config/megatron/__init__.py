"""Megatron's other flags, and what each of the two Megatrons means by ours."""
