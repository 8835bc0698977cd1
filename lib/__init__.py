"""The steps that the scripts call. The README has a map, in the order that data flows."""
