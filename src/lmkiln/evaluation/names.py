"""The prefixes and suffixes of the names of scores, as in `popular_hit@10_stderr`."""

STANDARD_ERROR = "_stderr"
SAMPLED = "sampled_"  # Among sampled negatives.
POPULAR, TFIDF = "popular_", "tfidf_"
BASELINES = {TFIDF: "TF-IDF", POPULAR: "most popular"}
