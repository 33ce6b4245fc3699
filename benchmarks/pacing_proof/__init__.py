"""What pacing saves on a real GPU, through `sweetspot serve --launch vllm`, against stock vLLM."""
