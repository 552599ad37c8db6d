"""Generation and scores: perplexity, HumanEval, GSM8K."""
