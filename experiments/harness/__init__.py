"""What the figures share: how one is found, run, judged and written."""
