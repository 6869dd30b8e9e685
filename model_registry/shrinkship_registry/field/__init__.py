"""What devices report: adding it up, closing days, and the views of the sums."""
