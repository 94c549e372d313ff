"""The retry loop, its policies, backoff and classifiers."""
