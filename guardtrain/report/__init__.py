"""What is made of a log: a headline, text, JSON, Markdown, a picture and the Memory tab.

`runs` finds the runs under a path, and gives a `summary.RunSummary` of each. Start reading there, since every output is
made from a summary. `jobs` says which stages make up a run, and `lone_ranks` joins ranks that were watched alone.

`headline` judges a run in a sentence, with `last_growth` for a job that died. `present` has the forecast of one that
runs, and `levels` its figures. `printout` and `table` are what `guardtrain report` prints. `markdown`, `plots` and
`picture` serve a TensorBoard that lacks the Memory tab in `tab`.

Nothing here imports torch.
"""
