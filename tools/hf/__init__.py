"""Conversion to Hugging Face's format, and the remote code that exports and grafts include."""
