"""`--deduplicate`: finds exact and near duplicates, in memory of a fixed size."""
