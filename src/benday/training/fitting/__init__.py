"""`fit` and `evaluate`: training and measuring over whole data sets."""
