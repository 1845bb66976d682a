"""From a graph to a program: `passes` rewrite it, `layouts` makes steps, `building` finishes them."""
