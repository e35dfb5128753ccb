data = dict(benchmark="voc", root="data", years=[2007, 2012], split=1, holdout=False)
