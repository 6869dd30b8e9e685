"""The ways to make a network smaller. Each takes a network and gives another."""
