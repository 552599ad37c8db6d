"""The arithmetic under the blocks: attention, linear products, RoPE and the loss."""
