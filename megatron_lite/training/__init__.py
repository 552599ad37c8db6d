"""Preparing a run, the loop, saving and stopping."""
