"""Building blocks for helper processes: framed messages over a socket, and limits on time and memory."""
