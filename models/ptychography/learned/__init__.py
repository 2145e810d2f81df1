"""Neural networks for ptychography. Attribute names of their modules are keys in stored weight files."""
