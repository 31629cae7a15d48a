"""From samples to closed windows: the event clock, the series catalog and the accumulators."""
