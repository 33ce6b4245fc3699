"""What each strategy saves on the traffic of real coding agents, through the gateway, on a real GPU."""
