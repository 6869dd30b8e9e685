"""What the device does offline: its cache, its profile, and loading the best model that it holds."""
