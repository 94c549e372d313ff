"""Time-outs, breakers, limiters, bulkheads, hedges and fallbacks."""
