"""The text-to-shards pipeline: find_files.py, read_*.py by format, tokenization.py, writer.py."""
