"""Models on disk: ours, Hugging Face's and Megatron's, and conversion between them."""
