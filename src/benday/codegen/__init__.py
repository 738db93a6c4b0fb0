"""What the kernel generators of all devices share."""
