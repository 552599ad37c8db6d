"""Any transformers language model, with LoRA and encoder-decoders."""
