"""Fine-tuning rows as examples: their forms, chat templates and loss masks."""
