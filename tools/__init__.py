"""What developers and tests run. None of it is shipped."""
