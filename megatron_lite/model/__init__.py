"""The decoder, its table of tensors and its loss."""
