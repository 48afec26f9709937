"""`train --eval`: scores that are followed during a run."""
