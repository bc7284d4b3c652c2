"""Served names, the revisions behind them, and getting a revision ready for a request."""
