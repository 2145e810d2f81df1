"""The `holo-lab` command. Its modules defer every import that loads NumPy, so that `--help` is fast."""
