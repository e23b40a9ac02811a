"""Run comparison: load run directories, group them over seeds, and build tables and figures."""
