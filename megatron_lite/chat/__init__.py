"""Fine-tuning rows as examples: templates, loss masks and packing."""
