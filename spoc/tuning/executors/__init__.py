"""The parent's side of the worker processes: it starts them, gives them commands and replaces them."""
