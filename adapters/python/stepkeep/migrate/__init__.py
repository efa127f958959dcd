"""Converts the checkpoints of hand-written routines. Run it as `python -m stepkeep.migrate`."""
