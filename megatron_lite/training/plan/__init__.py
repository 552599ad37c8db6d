"""From a request to a checked plan, before any model exists. A dry run is this same code."""
