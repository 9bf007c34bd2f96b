"""What runs in production.

`load` reads the bundles, `bundle_choice` picks one, and `loaded` wraps the model. Each call goes through `routing`.
Dynamo hands its graphs to `backend`, which has `compiler` and `stitching` put the replacements in. `fallback` has all
that happens when the bundle cannot serve. `helion`, `precompiled`, `ranges`, `snapshot` and `warmup` are imported only
where they are used.
"""
