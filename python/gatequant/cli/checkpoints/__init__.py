"""Hugging Face checkpoint folders. docs/checkpoints.md says what is read and written, and why."""
