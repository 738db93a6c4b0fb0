"""A static C library around the driver: what Python does for a session, as native code."""
