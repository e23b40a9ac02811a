"""Utilities that every package uses: errors, command lines, atomic files, locks and downloads."""
