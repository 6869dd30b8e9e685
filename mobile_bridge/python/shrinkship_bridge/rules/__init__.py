"""The device's decisions, as pure functions. The conformance cases hold every bridge to them."""
