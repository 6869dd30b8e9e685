"""The types that devices, the server and the publisher exchange. No I/O."""
