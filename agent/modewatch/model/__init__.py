"""The model bundle and inference."""
