"""Groups the incidents of all sources by outage, and ranks the suspects of each group."""
