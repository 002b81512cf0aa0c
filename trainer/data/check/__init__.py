"""`data check`: read a recipe's sources, and count what is in them."""
