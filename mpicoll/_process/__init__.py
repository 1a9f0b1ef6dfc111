"""The life of a rank: launch, first use, failure, fork and exit."""
