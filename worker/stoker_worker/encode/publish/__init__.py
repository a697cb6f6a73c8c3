"""From committed parts to the dataset."""
