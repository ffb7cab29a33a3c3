# The C examples.
