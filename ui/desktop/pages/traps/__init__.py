"""The Traps page, its editor and its tools."""
