"""What runs in production.

`load` reads the bundles, `bundle_choice` picks one, and `loaded` wraps the model. `server` has a router for each entry
point, and a method reaches it through `views`. Each call goes through `routing`. Dynamo hands its graphs to `backend`,
which has `compiler` and `stitching` put the replacements in. `fallback` has all that happens when the bundle cannot
serve. CUDA graphs add `replay`, and `shortcuts` if the model is frozen. The other modules are imported only where they
are used.
"""
