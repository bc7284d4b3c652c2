"""What the server and the operator share. Nothing here imports torch."""
