"""The C interface, as Python sees it."""
