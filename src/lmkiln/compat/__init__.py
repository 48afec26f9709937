"""The interfaces of the programs that lmkiln replaces, translated onto its engine."""
