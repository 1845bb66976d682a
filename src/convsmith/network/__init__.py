"""From a graph to a program: `passes` rewrite it, `layouts` makes steps, `memory` and `building` finish them."""
