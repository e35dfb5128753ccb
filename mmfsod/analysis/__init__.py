"""The HTML report of a run: error analysis, model probes and figures."""
