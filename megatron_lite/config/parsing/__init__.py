"""From flags, YAML and DeepSpeed's JSON to options."""
