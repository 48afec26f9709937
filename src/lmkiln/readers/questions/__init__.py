"""The files of a benchmark: questions with choices, with a continuation or with answers."""
