"""From records to a token store: schemas, the held-out split and the store."""
