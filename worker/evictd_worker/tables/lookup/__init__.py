"""The way of a lookup: `bags` sorts a request by table, `distinct` numbers its IDs, `admission` judges those that have
no row, `tracking` samples them, and `outputs` pools their rows. `lifecycle`, a folder up, takes them in turn.
"""
