"""What ops do with a structure and its buffer, between checking arguments and running recipes."""
