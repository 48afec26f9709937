"""Settings, each declared once, and the plan that resolves them. It imports no torch."""
