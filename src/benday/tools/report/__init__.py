"""`benday report`: one run of a model, as a web page."""
