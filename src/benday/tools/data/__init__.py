"""The data of `benday train`: from files as people save them to rows for `fit`."""
