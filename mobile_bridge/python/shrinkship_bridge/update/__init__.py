"""Everything that uses the network: checking in, downloading and sending reports."""
