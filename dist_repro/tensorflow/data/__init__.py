"""What feeds a Keras model or a loop: our `Batches`, and users' own datasets."""
