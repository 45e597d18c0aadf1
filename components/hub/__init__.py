"""Model loading and pipeline serialization, on disk and on the Hugging Face Hub."""
