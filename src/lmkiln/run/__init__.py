"""The run folder, and all that wires a plan into the training loop."""
