"""Testing your own ops."""
