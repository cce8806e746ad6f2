"""Runs the user's Python in a rank, over the engine that worker/python/ binds."""
