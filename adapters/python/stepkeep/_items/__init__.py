"""Tracked objects as items of the library. None of them needs torch."""
