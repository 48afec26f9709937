"""T5's span corruption (Raffel et al., 2020)."""
