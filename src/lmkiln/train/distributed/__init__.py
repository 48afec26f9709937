"""Ranks and their collectives; DDP and FSDP2."""
