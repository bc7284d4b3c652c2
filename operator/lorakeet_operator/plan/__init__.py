"""Pure decisions: what was observed in, what should be and what to report out."""
