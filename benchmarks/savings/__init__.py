"""How near `sweetspot savings` comes to the true difference between two runs, and how quick it is."""
