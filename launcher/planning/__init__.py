"""From a config and the nodes present to what each rank runs."""
