"""The report's figures. Each `plot_*` function maps a `ReportContext` to a `Plot`, or raises
`NotApplicable`.
"""
