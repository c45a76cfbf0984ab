"""What the operator sees and does: metrics, probes, the status page, draining by hand."""
