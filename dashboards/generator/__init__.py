"""One module for each dashboard, and what they are made of."""
