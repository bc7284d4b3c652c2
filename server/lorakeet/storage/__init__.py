"""From a source to files on this machine's disk. Nothing here imports torch or reads a tensor."""
