"""Judging pruning beside baselines with as many tokens: by known answers, or by the unpruned model's own."""
