"""The pages of the main window. `registry` lists them."""
