"""Learning a profile from ordinary traffic: what the engine did in each short window, against the meter's joules."""
