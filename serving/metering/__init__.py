"""The load on each replica, its meter, each request's share of the meter, and what is learned from that."""
