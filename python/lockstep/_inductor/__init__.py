"""This package is the compiler behind `trainer --compile`. worker/compile/inductor/ is the other side."""
