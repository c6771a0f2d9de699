"""Black-box conformance tests for any CRI runtime, and their runner."""
