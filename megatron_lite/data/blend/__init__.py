"""Many indexed files as one stream of samples: lists, order and batches."""
