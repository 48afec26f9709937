"""All code that depends on the hardware."""
