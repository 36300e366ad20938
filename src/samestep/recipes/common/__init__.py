"""What several recipes share. Not public."""
