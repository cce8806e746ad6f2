"""The compiler of `trainer --compile`. worker/compile/inductor/ is the other side."""
