"""The vLLM plugin. Installed copies name this package in their entry point."""
