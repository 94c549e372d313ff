"""The token bucket behind ``RateLimiter``, and the stores through which processes share one."""
