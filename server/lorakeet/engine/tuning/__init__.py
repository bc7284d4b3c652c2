"""Measures launch shapes on the card that is here: `lorakeet tune`."""
