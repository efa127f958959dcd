"""Python's values and arrays, to and from what the library stores."""
