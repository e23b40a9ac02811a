"""The typed configuration (schema.py), its parser (parse.py), and the config files."""
