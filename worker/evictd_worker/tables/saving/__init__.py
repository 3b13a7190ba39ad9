"""Rows outside the store: `snapshots` of whole tables, `exports` of what changed, and the `checksums` over both."""
