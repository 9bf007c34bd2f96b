"""The LLM agents. `team.py` is the way in, and `protocols.py` says all that they need from a build.

A `Team` runs one `RegionSearch` for each region. A search asks the `roles`, each of which holds a `Conversation` with
the LLM through `endpoint`.
"""
