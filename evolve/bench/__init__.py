"""`bench`: read a `suite`, keep each task `running` until it has a `row`, add up its `means`, and draw the `table`."""
