"""From a graph to a plan: `passes` rewrite it, `partition` cuts it, `layouts` makes steps, `assembly`
programs.
"""
