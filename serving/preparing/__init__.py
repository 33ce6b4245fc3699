"""Counting a request and fitting it to its limits."""
