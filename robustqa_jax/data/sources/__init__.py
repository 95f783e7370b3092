"""Public datasets: the MRQA download and TensorFlow Datasets."""
