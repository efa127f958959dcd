"""Reads the files of other tools. Each is checked first, and no code from one is run."""
