"""Turns a recipe and paths into a run, and a run into a model to use."""
