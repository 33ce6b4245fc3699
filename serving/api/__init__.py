"""Requests as they come in: who waits for the answer, the limits on size, and the dialects."""
