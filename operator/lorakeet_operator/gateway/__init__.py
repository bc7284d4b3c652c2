"""The router behind a deployment's URL. Any pod gives the right answer; the gateway picks a fast one."""
