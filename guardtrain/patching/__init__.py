"""The one table of the private names that guardtrain uses, and the one class that patches them.

`table.py` lists the names, `lookup.py` switches a feature off when one is missing, and `patches.py` applies and removes
patches. The code that uses the names is in `torch_internals` and in `integrations.lightning.internals`.
"""
