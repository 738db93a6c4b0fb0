"""Training: losses, optimizers, the training session, checkpoints and replicas."""
