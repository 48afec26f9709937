"""Scores any model that predicts text on questions: choices, continuations and answers."""
