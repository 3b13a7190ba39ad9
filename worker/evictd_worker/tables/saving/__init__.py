"""Rows outside the store.

A table is cut into `pieces`, whose chunks are stored as `frames`. A state dict has them as `bundles`. On the way back,
`matching` finds each table's pieces, also in `version1` and in `static_tables`, and `loading` builds it from them.
`snapshots` are whole tables as plain tensors, and `exports` what changed.
"""
